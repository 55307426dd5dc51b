{{- if .Values.postgres.enabled }}
{{- $self := list . "postgres" }}
{{- $name := printf "%s-postgres" (include "kit.name" .) }}
{{- $password := dig "data" "POSTGRES_PASSWORD" (randAlphaNum 32 | b64enc) (lookup "v1" "Secret" .Release.Namespace $name) }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "kit.metadata" $self | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep # as the volume is, which this password opens
data:
  POSTGRES_PASSWORD: {{ $password | quote }}
  KIT_DATABASE_URL: {{ printf "postgresql://kit:%s@%s/kit" (b64dec $password) $name | b64enc | quote }}
---
apiVersion: v1
kind: Service
metadata: {{- include "kit.metadata" $self | nindent 2 }}
spec:
  selector: {{- include "kit.selector" $self | nindent 4 }}
  ports:
    - {name: postgres, port: 5432}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "kit.metadata" $self | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "kit.selector" $self | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "kit.labels" . | nindent 14 }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "kit.metadata" $self | nindent 2 }}
spec:
  serviceName: {{ $name }}
  selector:
    matchLabels: {{- include "kit.selector" $self | nindent 6 }}
  template:
    metadata:
      labels: {{- include "kit.selector" $self | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {{- include "kit.podSecurity" 999 | nindent 8 }}
      imagePullSecrets:
        {{- range .Values.image.pullSecrets }}
        - name: {{ . | quote }}
        {{- end }}
      containers:
        - name: postgres
          image: {{ .Values.postgres.image | quote }}
          env:
            - {name: POSTGRES_USER, value: kit}
            - {name: PGDATA, value: /var/lib/postgresql/data/kit}
            - name: POSTGRES_PASSWORD
              valueFrom:
                secretKeyRef: {name: {{ $name }}, key: POSTGRES_PASSWORD}
          readinessProbe:
            exec:
              command: [pg_isready, --host=127.0.0.1, --username=kit]
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{ toJson .Values.postgres.resources }}
          securityContext: {{- include "kit.containerSecurity" . | nindent 12 }}
          volumeMounts:
            - {name: data, mountPath: /var/lib/postgresql/data}
            - {name: sockets, mountPath: /var/run/postgresql}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: sockets, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.postgres.storageClass }}
        storageClassName: {{ . | quote }}
        {{- end }}
        resources:
          requests: {storage: {{ .Values.postgres.size | quote }}}
{{- end }}
