{{- if and .Values.existingSecret .Values.secrets }}
{{ fail "Give existingSecret or secrets, not both" }}
{{- end }}
{{- if not .Values.existingSecret }}
{{- $needed := list "KIT_GITLAB_TOKEN" }}
{{- if not .Values.postgres.enabled }}{{ $needed = append $needed "KIT_DATABASE_URL" }}{{ end }}
{{- if not .Values.secrets.KIT_WEBHOOK_SIGNING_TOKEN }}{{ $needed = append $needed "KIT_WEBHOOK_SECRET" }}{{ end }}
{{- if .Values.console.oauthClientId }}{{ $needed = concat $needed (list "KIT_OAUTH_CLIENT_SECRET" "KIT_SESSION_SECRET") }}{{ end }}
{{- range $needed }}
{{- $_ := required (printf "Name an existingSecret, or set secrets.%s" .) (get $.Values.secrets .) }}
{{- end }}
apiVersion: v1
kind: Secret
metadata: {{- include "kit.metadata" (list . "secrets") | nindent 2 }}
data:
  {{- range $name, $value := .Values.secrets }}
  {{ $name | quote }}: {{ b64enc $value | quote }}
  {{- end }}
{{- end }}
{{- if .Values.ca.pem }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "kit.metadata" (list . "ca") | nindent 2 }}
data:
  ca.crt: {{ .Values.ca.pem | quote }}
{{- end }}
