{{- $monitoring := .Values.monitoring -}}
{{- if $monitoring.podMonitor.enabled }}
---
# One for both kinds of pod, so that the label `job` stands for the release.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "halfstep.metadata" (list . "pods" $monitoring.podMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "halfstep.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - {port: metrics, interval: {{ $monitoring.podMonitor.interval }}}
    {{- range until (include "halfstep.largest" (list . "perPod") | int) }}
    - {port: metrics-{{ . }}, interval: {{ $monitoring.podMonitor.interval }}}
    {{- end }}
{{- end }}
{{- if $monitoring.rules.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "halfstep.metadata" (list . "alerts" $monitoring.rules.labels) | nindent 2 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboards.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "halfstep.metadata" (list . "dashboards" $monitoring.dashboards.labels) | nindent 2 }}
data:
  {{- (.Files.Glob "files/dashboards/*.json").AsConfig | nindent 2 }}
{{- end }}
