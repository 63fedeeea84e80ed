{{- $policy := .Values.networkPolicy -}}
{{- if $policy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "halfstep.metadata" (list . "coordinator") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "halfstep.coordinators" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 7420}]
      {{- if or $policy.clients (not .Values.security.enabled) }}
      from:
        - podSelector:
            matchLabels:
              {{- include "halfstep.workers" . | nindent 14 }}
        {{- range $policy.clients }}
        - {{ toJson . }}
        {{- end }}
      {{- end }}
    {{- with $policy.scrapers }}
    - ports: [{port: 7421}]
      from: {{ toJson . }}
    {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "halfstep.metadata" (list . "worker") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "halfstep.workers" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    # NCCL and Gloo listen on any free port.
    - from:
        - podSelector:
            matchLabels:
              {{- include "halfstep.workers" . | nindent 14 }}
    {{- if $policy.scrapers }}
    - ports:
        {{- range until (int .Values.workers.perPod) }}
        - {port: {{ add 7430 . }}}
        {{- end }}
      from: {{ toJson $policy.scrapers }}
    {{- end }}
{{- end }}
