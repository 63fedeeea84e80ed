{{- $ingress := .Values.ingress -}}
{{- if ($ingress).enabled }}
{{- if not .Values.security.enabled }}
{{- fail "ingress needs security.enabled, or anyone could cancel jobs from the page" }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "halfstep.metadata" (list . "page") | nindent 2 }}
  annotations: {{ toJson $ingress.annotations }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  # Always, since the page sends tokens.
  tls:
    - hosts: [{{ required "ingress.host is required" $ingress.host | quote }}]
      {{- with $ingress.tlsSecret }}
      secretName: {{ quote . }}
      {{- end }}
  rules:
    - host: {{ quote $ingress.host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: {{ include "halfstep.name" . }}-coordinator, port: {name: web}}
{{- end }}
