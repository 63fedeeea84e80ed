{{/* Short enough for a StatefulSet's name with "-coordinator" after it. */}}
{{- define "halfstep.name" -}}
{{- ternary .Release.Name (printf "%s-halfstep" .Release.Name) (contains "halfstep" .Release.Name) | trunc 40 | trimSuffix "-" -}}
{{- end }}

{{- define "halfstep.selector" -}}
app.kubernetes.io/name: halfstep
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "halfstep.coordinators" -}}
{{ include "halfstep.selector" . }}
app.kubernetes.io/component: coordinator
{{- end }}

{{/* Takes the root and a pool. */}}
{{- define "halfstep.workers" -}}
{{ include "halfstep.selector" (first .) }}
app.kubernetes.io/component: {{ (last .).component }}
{{- end }}

{{/* The pools of workers as a JSON list. Each has the keys of `workers`, an image and a component. */}}
{{- define "halfstep.pools" -}}
{{- $pools := list (merge (dict "component" "worker") (deepCopy .Values.workers)) -}}
{{- with .Values.transformersWorkers }}
{{- if .replicas }}
{{- $pool := merge (dict "component" "transformers-worker" "engine" "transformers") (deepCopy $.Values.workers) -}}
{{- range $key, $value := . }}{{ $_ := set $pool $key $value }}{{ end -}}
{{- $tag := .image.tag | default (printf "%v-transformers" ($.Values.image.tag | default $.Chart.AppVersion)) -}}
{{- $_ := set $pool "image" (printf "%s:%s" (.image.repository | default $.Values.image.repository) $tag) -}}
{{- $pools = append $pools $pool -}}
{{- end }}
{{- end }}
{{- toJson $pools -}}
{{- end }}

{{/* Takes the root and a key. Gives the largest value that a pool has for it. */}}
{{- define "halfstep.largest" -}}
{{- $key := last . }}{{ $largest := 0 -}}
{{- range include "halfstep.pools" (first .) | fromJsonArray }}{{ $largest = max $largest (int (get . $key)) }}{{ end -}}
{{- $largest -}}
{{- end }}

{{/* Takes the root, a suffix for the name, and optionally more labels. */}}
{{- define "halfstep.metadata" -}}
{{- $root := first . -}}
name: {{ include "halfstep.name" $root }}-{{ index . 1 }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "halfstep.selector" $root | nindent 2 }}
  app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $root.Release.Service }}
  {{- if and (eq (len .) 3) (last .) }}
  {{- toYaml (last .) | nindent 2 }}
  {{- end }}
{{- end }}

{{- define "halfstep.tlsSecret" -}}
{{ .Values.security.tlsSecret | default (printf "%s-tls" (include "halfstep.name" .)) }}
{{- end }}

{{- define "halfstep.tokenSecret" -}}
{{ .Values.security.tokenSecret | default (printf "%s-tokens" (include "halfstep.name" .)) }}
{{- end }}

{{/* What both kinds of pod have. Takes the root and that kind's values. */}}
{{- define "halfstep.pod" -}}
{{- $root := first . -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext: {{ mergeOverwrite (deepCopy $root.Values.podSecurityContext) ((last .).podSecurityContext | default dict) | toJson }}
{{- with $root.Values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- range $key, $value := pick (last .) "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName" }}
{{- if $value }}
{{ $key }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes the root, the values of that kind of pod, and the name of the port with the probes. */}}
{{- define "halfstep.container" -}}
{{- $root := first . -}}
image: {{ (index . 1).image | default (printf "%s:%v" $root.Values.image.repository ($root.Values.image.tag | default $root.Chart.AppVersion)) | quote }}
imagePullPolicy: {{ $root.Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
    {{- with (index . 1).capabilities }}
    add: {{ toJson . }}
    {{- end }}
startupProbe:
  httpGet: {path: /healthz, port: {{ last . }}}
  periodSeconds: 1
  failureThreshold: 300
livenessProbe:
  httpGet: {path: /healthz, port: {{ last . }}}
  timeoutSeconds: 5
  failureThreshold: 6
readinessProbe:
  httpGet: {path: /readyz, port: {{ last . }}}
  periodSeconds: 2
  timeoutSeconds: 5
{{- end }}

{{- define "halfstep.mounts" -}}
- {name: data, mountPath: /data}
- {name: tmp, mountPath: /tmp}
{{- range $index, $root := .Values.dataRoots }}
- {name: root-{{ $index }}, mountPath: {{ $root.mountPath | quote }}, readOnly: true}
{{- end }}
{{- if .Values.security.enabled }}
- {name: tls, mountPath: /etc/halfstep/tls, readOnly: true}
- {name: tokens, mountPath: /etc/halfstep/tokens, readOnly: true}
{{- end }}
{{- end }}

{{/* Takes the root, and the keys of each secret that the pod may see. */}}
{{- define "halfstep.volumes" -}}
{{- $root := first . -}}
- name: data
  persistentVolumeClaim:
    claimName: {{ $root.Values.volume.existingClaim | default (printf "%s-data" (include "halfstep.name" $root)) }}
- {name: tmp, emptyDir: {}}
{{- range $index, $more := $root.Values.dataRoots }}
- {{ merge (dict "name" (printf "root-%d" $index)) $more.volume | toJson }}
{{- end }}
{{- if $root.Values.security.enabled }}
{{- $secrets := dict "tls" (include "halfstep.tlsSecret" $root) "tokens" (include "halfstep.tokenSecret" $root) }}
{{- range $name, $keys := last . }}
- name: {{ $name }}
  secret:
    secretName: {{ get $secrets $name }}
    defaultMode: 0440
    items:
      {{- range $keys }}
      - {key: {{ . }}, path: {{ . }}}
      {{- end }}
{{- end }}
{{- end }}
{{- end }}
