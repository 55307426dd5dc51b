{{- $sandbox := .Values.sandbox }}
{{- $keys := .Values.worker.secretKeys }}
{{- $others := list "KIT_DATABASE_URL" "KIT_WEBHOOK_SECRET" "KIT_WEBHOOK_SIGNING_TOKEN" "KIT_OAUTH_CLIENT_SECRET" "KIT_SESSION_SECRET" }}
{{- range keys .Values.secrets | sortAlpha }}
{{- if not (has . $others) }}{{ $keys = append $keys . }}{{ end }}
{{- end }}
{{ include "kit.process" (dict
  "root" . "name" "worker" "ports" (dict "metrics" 9090) "live" "/healthz" "ready" "/healthz"
  "args" (list "worker")
  "secrets" (list "KIT_GITLAB_TOKEN")
  "optionalSecrets" (without (uniq $keys) "KIT_GITLAB_TOKEN" "KIT_DATABASE_URL")
  "env" (dict
    "KIT_MODEL" .Values.model
    "KIT_CONCURRENCY" .Values.worker.concurrency
    "KIT_CHECKOUT_KEEP_COUNT" $sandbox.volume.keep
    "KIT_CHECKOUT_KEEP_DAYS" $sandbox.volume.keepDays
    "KIT_SANDBOX" "kubernetes"
    "KIT_SANDBOX_IMAGE" ($sandbox.image | default (include "kit.image" (list . "sandbox")))
    "KIT_SANDBOX_MEMORY_MB" $sandbox.memoryLimitMb
    "KIT_KUBERNETES_NAMESPACE" (include "kit.sandboxNamespace" .)
    "KIT_KUBERNETES_HELPER_IMAGE" (include "kit.image" (list . "kit"))
    "KIT_KUBERNETES_PULL_POLICY" .Values.image.pullPolicy
    "KIT_KUBERNETES_PULL_SECRETS" $sandbox.pullSecrets
    "KIT_KUBERNETES_RUNTIME_CLASS" $sandbox.runtimeClassName
    "KIT_KUBERNETES_NODE_SELECTOR" $sandbox.nodeSelector
    "KIT_KUBERNETES_TOLERATIONS" $sandbox.tolerations
    "KIT_KUBERNETES_CPU_REQUEST" $sandbox.cpuRequest
    "KIT_KUBERNETES_CPU_LIMIT" $sandbox.cpuLimit
    "KIT_KUBERNETES_MEMORY_REQUEST_MB" $sandbox.memoryRequestMb
    "KIT_KUBERNETES_TMP_SIZE" $sandbox.tmpSize
    "KIT_KUBERNETES_VOLUME_SIZE" $sandbox.volume.size
    "KIT_KUBERNETES_STORAGE_CLASS" $sandbox.volume.storageClass
    "KIT_KUBERNETES_WARM_SECONDS" $sandbox.warmSeconds
    "KIT_KUBERNETES_START_SECONDS" $sandbox.startSeconds
    "KIT_KUBERNETES_ACCEPT_OPEN_NETWORK" $sandbox.acceptOpenNetwork
  )
) }}
{{- with .Values.worker.autoscaling }}
{{- if .enabled }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {{- include "kit.metadata" (list $ "worker") | nindent 2 }}
spec:
  scaleTargetRef:
    name: {{ include "kit.name" $ }}-worker
  # Never none: workers also run the sweep and the schedules.
  minReplicaCount: {{ max 1 $.Values.worker.replicas }}
  maxReplicaCount: {{ .maxReplicas }}
  triggers:
    - type: prometheus
      metadata:
        serverAddress: {{ required "worker.autoscaling.prometheusUrl is required" .prometheusUrl | quote }}
        # Running jobs count too, or the workers would be taken away as soon as they had claimed the backlog.
        query: >-
          max(kit_jobs_claimable{namespace="{{ $.Release.Namespace }}"})
          + max(kit_jobs{namespace="{{ $.Release.Namespace }}", state="running"})
        threshold: {{ $.Values.worker.concurrency | quote }}
{{- end }}
{{- end }}
