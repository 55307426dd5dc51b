{{/*
One process of the product, as a Deployment with its disruption budget. Takes:
  root, name, args, ports (numbers by name), env (a map), secrets and optionalSecrets (lists of keys), live and ready (paths)
*/}}
{{- define "kit.process" -}}
{{- $root := .root }}
{{- $values := get $root.Values .name }}
{{- $self := list $root .name }}
{{- $worker := eq .name "worker" }}
{{- $probed := ternary "metrics" "http" $worker }}
{{- $ca := include "kit.caConfigMap" $root }}
{{- $env := dict "KIT_GITLAB_URL" (required "gitlab.url is required" $root.Values.gitlab.url) "KIT_LOG_FORMAT" "json" }}
{{- $_ := set $env "KIT_CONSOLE_URL" (include "kit.consoleUrl" $root) }}
{{- with .ports.metrics }}{{ $_ := set $env "KIT_METRICS_PORT" . }}{{ end }}
{{- if $ca }}{{ $_ := set $env "KIT_CA_BUNDLE" "/etc/kit/ca/ca.crt" }}{{ end }}
{{- with $root.Values.proxy.url }}
{{- $except := concat (list "localhost" "127.0.0.1" ".svc" ".cluster.local") $root.Values.proxy.except }}
{{- $env = merge $env (dict "HTTP_PROXY" . "HTTPS_PROXY" . "http_proxy" . "NO_PROXY" (join "," $except)) }}
{{- end }}
{{- range $more := list .env $root.Values.env $values.env }}
{{- range $name, $value := $more }}{{ $_ := set $env $name $value }}{{ end }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "kit.metadata" $self | nindent 2 }}
spec:
  {{- if not (and $worker $values.autoscaling.enabled) }}
  replicas: {{ $values.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {{- include "kit.selector" $self | nindent 6 }}
  template:
    metadata:
      labels: {{- include "kit.selector" $self | nindent 8 }}
      annotations:
        # A change of either restarts the pods, which read them only at their start.
        checksum/inputs: {{ list $root.Values.secrets $root.Values.ca.pem | toJson | sha256sum }}
        {{- with $values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      {{- if $worker }}
      serviceAccountName: {{ include "kit.name" $root }}-worker
      {{- end }}
      automountServiceAccountToken: {{ $worker }}
      # A Service named `kit-acceptor` would set variables such as KIT_ACCEPTOR_PORT.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      securityContext: {{- include "kit.podSecurity" 10001 | nindent 8 }}
      imagePullSecrets:
        {{- range $root.Values.image.pullSecrets }}
        - name: {{ . | quote }}
        {{- end }}
      nodeSelector: {{ toJson $values.nodeSelector }}
      tolerations: {{ toJson $values.tolerations }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "kit.selector" $self | nindent 14 }}
      # No new pod serves before the schema is its own, and the old ones stay until it does. Migrations take a lock.
      initContainers:
        - name: migrate
          image: {{ include "kit.image" (list $root "kit") | quote }}
          imagePullPolicy: {{ $root.Values.image.pullPolicy }}
          args: [migrate]
          env: {{- include "kit.secretVariable" (list $root "KIT_DATABASE_URL" false) | nindent 12 }}
          resources: {{ toJson $values.resources }}
          securityContext: {{- include "kit.containerSecurity" . | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      containers:
        - name: {{ .name }}
          image: {{ include "kit.image" (list $root "kit") | quote }}
          imagePullPolicy: {{ $root.Values.image.pullPolicy }}
          args: {{ toJson .args }}
          env:
            {{- range $name, $value := $env }}
            {{- if ne (toString $value) "" }}
            - name: {{ $name | quote }}
              value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}
            {{- end }}
            {{- end }}
            {{- range prepend .secrets "KIT_DATABASE_URL" }}
            {{- include "kit.secretVariable" (list $root . false) | nindent 12 }}
            {{- end }}
            {{- range .optionalSecrets }}
            {{- include "kit.secretVariable" (list $root . true) | nindent 12 }}
            {{- end }}
          ports:
            {{- range $name, $port := .ports }}
            - {name: {{ $name }}, containerPort: {{ $port }}}
            {{- end }}
          startupProbe:
            httpGet: {path: {{ .live }}, port: {{ $probed }}}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: {{ .live }}, port: {{ $probed }}}
            periodSeconds: 20
            timeoutSeconds: 10
          readinessProbe:
            httpGet: {path: {{ .ready }}, port: {{ $probed }}}
            periodSeconds: 5
            timeoutSeconds: 5
          {{- if not $worker }}
          # Requests keep coming until every proxy has heard that the pod is going, and GitLab never retries a webhook.
          lifecycle:
            preStop:
              sleep: {seconds: 15}
          {{- end }}
          resources: {{ toJson $values.resources }}
          securityContext: {{- include "kit.containerSecurity" . | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: data, mountPath: /var/lib/kit}
            {{- if $ca }}
            - {name: ca, mountPath: /etc/kit/ca, readOnly: true}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        - {name: data, emptyDir: {sizeLimit: {{ $values.dataSize | default "100Mi" | quote }}}}
        {{- if $ca }}
        - {name: ca, configMap: {name: {{ $ca | quote }}}}
        {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "kit.metadata" $self | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "kit.selector" $self | nindent 6 }}
{{- if not $worker }}
---
apiVersion: v1
kind: Service
metadata: {{- include "kit.metadata" $self | nindent 2 }}
spec:
  selector: {{- include "kit.selector" $self | nindent 4 }}
  ports:
    - {name: http, port: 80, targetPort: http}
{{- end }}
{{- end }}
