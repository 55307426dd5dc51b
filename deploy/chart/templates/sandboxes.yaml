{{- $namespace := include "kit.sandboxNamespace" . }}
{{- if le (int .Values.sandbox.volume.quota) (int .Values.sandbox.volume.keep) }}
{{ fail "sandbox.volume.quota must be above sandbox.volume.keep, or no volume would be collected before the cluster refuses a new one" }}
{{- end }}
{{- if .Values.sandbox.createNamespace }}
apiVersion: v1
kind: Namespace
metadata:
  name: {{ $namespace | quote }}
  labels:
    {{- include "kit.labels" . | nindent 4 }}
    pod-security.kubernetes.io/enforce: restricted
{{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: deny-all, namespace: {{ $namespace | quote }}}
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
---
# With the next one, this lets a worker test deny-all: the listener accepts every pod here, and only the control may send.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: probe-listener, namespace: {{ $namespace | quote }}}
spec:
  podSelector:
    matchLabels: {kit-agency/role: listener}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {}}]
      ports: [{port: 8099}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: probe-control, namespace: {{ $namespace | quote }}}
spec:
  podSelector:
    matchLabels: {kit-agency/role: control}
  policyTypes: [Egress]
  egress:
    - to: [{podSelector: {matchLabels: {kit-agency/role: listener}}}]
      ports: [{port: 8099}]
---
apiVersion: v1
kind: ResourceQuota
metadata: {name: volumes, namespace: {{ $namespace | quote }}}
spec:
  hard:
    persistentvolumeclaims: {{ .Values.sandbox.volume.quota | int | quote }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: worker, namespace: {{ $namespace | quote }}}
rules:
  - apiGroups: [""]
    resources: [pods, persistentvolumeclaims]
    verbs: [get, list, create, patch, delete]
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [get, create]
  - apiGroups: [""]
    resources: [events]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: worker, namespace: {{ $namespace | quote }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: worker}
subjects:
  - {kind: ServiceAccount, name: {{ include "kit.name" . }}-worker, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "kit.metadata" (list . "worker") | nindent 2 }}
  annotations: {{ toJson .Values.worker.serviceAccountAnnotations }}
