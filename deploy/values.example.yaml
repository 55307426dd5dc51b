image:
  registry: registry.example.com/platform/kit-agency
gitlab:
  url: https://gitlab.example.com
existingSecret: kit
ingress:
  host: kit.example.com
  tlsSecret: kit-tls
