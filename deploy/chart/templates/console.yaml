{{- if .Values.console.oauthClientId }}
{{- if not (or .Values.console.url .Values.ingress.consoleHost) }}
{{ fail "The console needs ingress.consoleHost or console.url, since GitLab sends people back there after they sign in" }}
{{- end }}
{{ include "kit.process" (dict
  "root" . "name" "console" "ports" (dict "http" 8081) "live" "/healthz" "ready" "/healthz"
  "args" (list "console" "--host" "0.0.0.0" "--port" "8081")
  "env" (dict "KIT_OAUTH_CLIENT_ID" .Values.console.oauthClientId)
  "secrets" (list "KIT_OAUTH_CLIENT_SECRET" "KIT_SESSION_SECRET")
  "optionalSecrets" list
) }}
{{- else if or .Values.ingress.consoleHost .Values.console.url }}
{{ fail "The console needs console.oauthClientId: without an OAuth application it would show every project to anyone" }}
{{- end }}
