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
    - ports: [{port: 7420}, {port: 7422}]
      {{- if or $policy.clients (not .Values.security.enabled) }}
      from:
        {{- range $pools }}
        - podSelector:
            matchLabels:
              {{- include "halfstep.workers" (list $ .) | nindent 14 }}
        {{- end }}
        - podSelector:
            matchLabels:
              {{- include "halfstep.jobs" . | nindent 14 }}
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
    # NCCL and Gloo listen on any free port, and a job may span the pools of its engine.
    - from:
        {{- $engine := .engine }}
        {{- range $pools }}
        {{- if eq .engine $engine }}
        - podSelector:
            matchLabels:
              {{- include "halfstep.workers" (list $ .) | nindent 14 }}
        {{- end }}
        {{- end }}
    {{- if $policy.scrapers }}
    - ports:
        {{- range until (int .perPod) }}
        - {port: {{ add 7430 . }}}
        {{- end }}
      from: {{ toJson $policy.scrapers }}
    {{- end }}
{{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "halfstep.metadata" (list . "job") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "halfstep.jobs" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              {{- include "halfstep.jobs" . | nindent 14 }}
    {{- with $policy.scrapers }}
    - ports: [{port: 7430}]
      from: {{ toJson . }}
    {{- end }}
{{- end }}
