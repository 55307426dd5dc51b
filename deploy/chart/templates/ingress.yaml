{{- with .Values.ingress }}
{{- if or .host .consoleHost }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "kit.metadata" (list $ "ingress") | nindent 2 }}
  annotations: {{ toJson .annotations }}
spec:
  {{- with .className }}
  ingressClassName: {{ . | quote }}
  {{- end }}
  tls:
    - hosts: {{ list .host .consoleHost | compact | uniq | toJson }}
      {{- with .tlsSecret }}
      secretName: {{ . | quote }}
      {{- end }}
  rules:
    {{- with .host }}
    - host: {{ . | quote }}
      http:
        paths:
          {{- range list "/webhook" "/sync" "/healthz" "/readyz" }}
          - path: {{ . }}
            pathType: Exact
            backend:
              service: {name: {{ include "kit.name" $ }}-acceptor, port: {name: http}}
          {{- end }}
    {{- end }}
    {{- with .consoleHost }}
    - host: {{ . | quote }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: {{ include "kit.name" $ }}-console, port: {name: http}}
    {{- end }}
{{- end }}
{{- end }}
