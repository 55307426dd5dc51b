{{- define "kit.name" -}}
{{ .Release.Name | trunc 40 | trimSuffix "-" }}
{{- end }}

{{- define "kit.labels" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes a list: the root, and a component's name. */}}
{{- define "kit.selector" -}}
{{ include "kit.labels" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "kit.metadata" -}}
name: {{ include "kit.name" (first .) }}-{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels: {{- include "kit.selector" . | nindent 2 }}
{{- end }}

{{/*
Takes a list: the root, and an image's name. The release pipeline writes digests/<name> for the appVersion's images.
image.digests is absent after `helm upgrade --reuse-values` from a chart that did not have it.
*/}}
{{- define "kit.image" -}}
{{- $root := first . -}}
{{- $digest := get ($root.Values.image.digests | default dict) (last .) -}}
{{- if not (or $digest $root.Values.image.tag) -}}
{{- $digest = $root.Files.Get (printf "digests/%s" (last .)) | trim -}}
{{- end -}}
{{ required "image.registry is required: the folder of a registry that holds the images kit and sandbox" $root.Values.image.registry | trimSuffix "/" }}/{{ last . }}:{{ $root.Values.image.tag | default $root.Chart.AppVersion }}{{ with $digest }}@{{ . }}{{ end }}
{{- end }}

{{- define "kit.sandboxNamespace" -}}
{{- $name := .Values.sandbox.namespace | default (printf "%s-sandboxes" (trunc 53 .Release.Namespace)) -}}
{{- if eq $name .Release.Namespace -}}
{{ fail "sandbox.namespace must differ from the release's: whoever can create pods in a namespace can read its Secrets" }}
{{- end -}}
{{ $name }}
{{- end }}

{{- define "kit.publicUrl" -}}
{{- if .Values.publicUrl }}{{ .Values.publicUrl }}
{{- else if .Values.ingress.host }}https://{{ .Values.ingress.host }}
{{- else }}http://{{ include "kit.name" . }}-acceptor.{{ .Release.Namespace }}.svc
{{- end }}
{{- end }}

{{- define "kit.consoleUrl" -}}
{{- if .Values.console.oauthClientId -}}
{{ .Values.console.url | default (printf "https://%s" .Values.ingress.consoleHost) }}
{{- end }}
{{- end }}

{{- define "kit.caConfigMap" -}}
{{ .Values.ca.existingConfigMap | default (ternary (printf "%s-ca" (include "kit.name" .)) "" (ne .Values.ca.pem "")) }}
{{- end }}

{{/* Takes a list: the root, a key of the Secret, and whether it may be absent. */}}
{{- define "kit.secretVariable" -}}
{{- $root := first . -}}
- name: {{ index . 1 | quote }}
  valueFrom:
    secretKeyRef:
      {{- if and (eq (index . 1) "KIT_DATABASE_URL") $root.Values.postgres.enabled }}
      name: {{ include "kit.name" $root }}-postgres
      {{- else }}
      name: {{ $root.Values.existingSecret | default (printf "%s-secrets" (include "kit.name" $root)) | quote }}
      {{- end }}
      key: {{ index . 1 | quote }}
      optional: {{ last . }}
{{- end }}

{{- define "kit.podSecurity" -}}
runAsNonRoot: true
runAsUser: {{ . }}
runAsGroup: {{ . }}
fsGroup: {{ . }}
fsGroupChangePolicy: OnRootMismatch
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "kit.containerSecurity" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
{{- end }}
