# docs/how-to/install-on-kubernetes.md has a short values file to start from.

image:
  # The folder of a registry that holds the images `kit` and `sandbox`. Required.
  registry: ""
  # The chart's appVersion if empty.
  tag: ""
  # As sha256:HEX. A digest takes precedence over the tag, which anyone who can push to the registry can overwrite.
  # A published chart defaults to the digests that its pipeline built, unless `tag` is set.
  digests:
    kit: ""
    sandbox: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

gitlab:
  # Required.
  url: ""

# The acceptor's address as GitLab reaches it. If empty, the Ingress's, or else the Service's.
publicUrl: ""

# The model for projects that name none, as provider/model.
model: ""

# A Secret of yours. Its keys are the names of variables, and each process is given only its own:
#   all        KIT_DATABASE_URL (unless postgres.enabled)
#   acceptor   KIT_WEBHOOK_SECRET or KIT_WEBHOOK_SIGNING_TOKEN
#   worker     KIT_GITLAB_TOKEN, and those in worker.secretKeys
#   console    KIT_OAUTH_CLIENT_SECRET, KIT_SESSION_SECRET
existingSecret: ""
# Or the same keys with their values, for a trial. Helm stores them in the release. Other keys go to the workers.
secrets: {}

# The authorities that sign GitLab's certificate: as text, or a ConfigMap of yours with the key ca.crt.
ca:
  pem: ""
  existingConfigMap: ""

proxy:
  url: ""
  # Hosts that are reached directly. The cluster's own names and its API server always are.
  except: []

# Settings for every process, by variable name. Each process also has an `env` of its own.
env: {}

acceptor:
  replicas: 2
  env: {}
  resources:
    requests: {cpu: 100m, memory: 192Mi}
    limits: {memory: 512Mi}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []

worker:
  replicas: 2
  # How many agents' jobs each runs at once.
  concurrency: 4
  env: {}
  # Keys of the Secret that the workers get if they are there.
  secretKeys: [ANTHROPIC_API_KEY, OPENAI_API_KEY, GEMINI_API_KEY, GOOGLE_API_KEY, MISTRAL_API_KEY, OPENROUTER_API_KEY]
  # The room for each worker's copies of the repositories.
  dataSize: 20Gi
  # For a cloud's workload identity, such as a role that may call Bedrock.
  serviceAccountAnnotations: {}
  resources:
    requests: {cpu: 250m, memory: 512Mi}
    limits: {memory: 2Gi}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  # Needs KEDA, and a Prometheus that scrapes the workers. `replicas` is then the least number.
  autoscaling:
    enabled: false
    prometheusUrl: ""
    maxReplicas: 10

# The console runs only with an OAuth application, since that is how it knows who may see which project.
console:
  oauthClientId: ""
  # Its address in a browser. If empty, the Ingress's.
  url: ""
  replicas: 1
  env: {}
  resources:
    requests: {cpu: 50m, memory: 192Mi}
    limits: {memory: 512Mi}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []

ingress:
  # Each host that is set gets a rule.
  host: ""
  consoleHost: ""
  className: ""
  annotations: {}
  # A certificate for both hosts. If empty, the ingress controller's own is used.
  tlsSecret: ""

sandbox:
  # For this installation's sandboxes and nothing else. If empty, the release's namespace with `-sandboxes` added.
  namespace: ""
  createNamespace: true
  # For projects that name none. If empty, `sandbox` from image.registry.
  image: ""
  # Secrets in the sandboxes' namespace. The kubelet reads them; no pod does.
  pullSecrets: []
  runtimeClassName: ""
  nodeSelector: {}
  tolerations: []
  cpuRequest: 500m
  cpuLimit: "4"
  memoryRequestMb: 1024
  memoryLimitMb: 4096
  tmpSize: 10Gi
  warmSeconds: 120
  startSeconds: 600
  volume:
    size: 50Gi
    storageClass: ""
    # A volume goes when its merge request ends, or once it has been idle this long.
    keepDays: 7
    # The least recently used are deleted beyond this number.
    keep: 40
    # The cluster refuses to make more than this number. The room above `keep` is for the time between collections.
    quota: 60
  # Run agents even though the cluster ignores NetworkPolicy. They can then reach whatever any pod can.
  acceptOpenNetwork: false

# One Postgres pod with no backup and no replica, for a trial.
postgres:
  enabled: false
  image: docker.io/library/postgres:16-bookworm
  size: 10Gi
  storageClass: ""
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 1Gi}

# A PodMonitor and the alert rules, for the Prometheus Operator.
monitoring:
  enabled: false
  labels: {}
