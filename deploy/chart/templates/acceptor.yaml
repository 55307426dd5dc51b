{{ include "kit.process" (dict
  "root" . "name" "acceptor" "ports" (dict "http" 8080 "metrics" 9090) "live" "/healthz" "ready" "/readyz"
  "args" (list "acceptor" "--host" "0.0.0.0" "--port" "8080")
  "env" (dict "KIT_PUBLIC_URL" (include "kit.publicUrl" .))
  "secrets" list
  "optionalSecrets" (list "KIT_WEBHOOK_SECRET" "KIT_WEBHOOK_SIGNING_TOKEN")
) }}
