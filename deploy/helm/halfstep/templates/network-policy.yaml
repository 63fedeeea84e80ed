{{- $policy := .Values.networkPolicy -}}
{{- $pools := include "halfstep.pools" . | fromJsonArray -}}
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
        {{- range $pools }}
        - podSelector:
            matchLabels:
              {{- include "halfstep.workers" (list $ .) | nindent 14 }}
        {{- end }}
        {{- range $policy.clients }}
        - {{ toJson . }}
        {{- end }}
      {{- end }}
    {{- with $policy.scrapers }}
    - ports: [{port: 7421}]
      from: {{ toJson . }}
    {{- end }}
{{- range $pools }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "halfstep.metadata" (list $ .component) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "halfstep.workers" (list $ .) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    # NCCL and Gloo listen on any free port.
    - from:
        - podSelector:
            matchLabels:
              {{- include "halfstep.workers" (list $ .) | nindent 14 }}
    {{- if $policy.scrapers }}
    - ports:
        {{- range until (int .perPod) }}
        - {port: {{ add 7430 . }}}
        {{- end }}
      from: {{ toJson $policy.scrapers }}
    {{- end }}
{{- end }}
{{- end }}
