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

{{/* The pods of the batch Jobs that `halfstep manifest` prints. */}}
{{- define "halfstep.jobs" -}}
{{ include "halfstep.selector" . }}
app.kubernetes.io/component: job
{{- end }}

{{/* Takes the root, a pool's own `image`, and what its tag has after the root's. */}}
{{- define "halfstep.image" -}}
{{- $root := first . }}{{ $own := index . 1 | default dict }}{{ $image := $root.Values.image -}}
{{- $isRoots := not (or $own.repository $own.tag (last .)) -}}
{{- $digest := $own.digest | default (ternary $image.digest "" $isRoots) -}}
{{- if and $image.digest (not $digest) (not $own.tag) }}
{{- fail "image.digest is set, so a pool with another image needs a digest or a tag of its own" }}
{{- end }}
{{- $own.repository | default $image.repository }}
{{- if $digest }}@{{ $digest }}
{{- else }}:{{ $own.tag | default (printf "%v%s" ($image.tag | default $root.Chart.AppVersion) (last .)) }}
{{- end }}
{{- end }}

{{/* The pools of workers as a JSON list. Each has the keys of `workers`, an image and a component. */}}
{{- define "halfstep.pools" -}}
{{- $given := dict "worker" dict -}}
{{- with .Values.transformersWorkers }}
{{- if or .replicas (.autoscaling).enabled }}
{{- $_ := set $given "transformers-worker" (merge (dict "engine" "transformers") .) }}
{{- end }}
{{- end }}
{{- range $name, $own := .Values.workerPools }}{{ $_ := set $given (printf "worker-%s" $name) $own }}{{ end -}}
{{- $pools := list -}}
{{- range $component, $own := $given }}
{{- $pool := merge (dict "component" $component "engine" "native") (deepCopy $.Values.workers) -}}
{{- /* Each pool would otherwise scale to the whole demand. */ -}}
{{- if ne $component "worker" }}{{ $_ := set $pool "autoscaling" dict }}{{ end -}}
{{- range $key, $value := $own }}{{ $_ := set $pool $key $value }}{{ end -}}
{{- $suffix := ternary "" "-transformers" (eq $pool.engine "native") -}}
{{- $_ := set $pool "image" (include "halfstep.image" (list $ $own.image $suffix)) -}}
{{- $pools = append $pools $pool -}}
{{- end }}
{{- toJson $pools -}}
{{- end }}

{{/* Takes a kind of pod's values, and its selector, whose labels it cannot replace. */}}
{{- define "halfstep.podMetadata" -}}
labels: {{ merge (fromYaml (last .)) ((first .).podLabels | default dict) | toJson }}
annotations: {{ toJson (first .).podAnnotations }}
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
{{- range $key, $value := pick (last .) "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName" "serviceAccountName" "schedulerName" }}
{{- if $value }}
{{ $key }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes the root, the values of that kind of pod, and the name of the port with the probes. */}}
{{- define "halfstep.container" -}}
{{- $root := first . -}}
image: {{ (index . 1).image | default (include "halfstep.image" (list $root dict "")) | quote }}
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

{{/* Takes the root and the values of that kind of pod. */}}
{{- define "halfstep.mounts" -}}
{{- $values := (first .).Values -}}
- {name: data, mountPath: /data}
- {name: tmp, mountPath: /tmp}
{{- range $index, $root := $values.dataRoots }}
- {name: root-{{ $index }}, mountPath: {{ $root.mountPath | quote }}, readOnly: true}
{{- end }}
{{- range (last .).extraVolumeMounts }}
- {{ toJson . }}
{{- end }}
{{- if $values.security.enabled }}
- {name: tls, mountPath: /etc/halfstep/tls, readOnly: true}
- {name: tokens, mountPath: /etc/halfstep/tokens, readOnly: true}
{{- end }}
{{- end }}

{{/* Takes the root, the values of that kind of pod, and the keys of each secret that it may see. No
keys means all. */}}
{{- define "halfstep.volumes" -}}
{{- $root := first . -}}
- name: data
  persistentVolumeClaim:
    claimName: {{ $root.Values.volume.existingClaim | default (printf "%s-data" (include "halfstep.name" $root)) }}
- {name: tmp, emptyDir: {}}
{{- range $index, $more := $root.Values.dataRoots }}
- {{ merge (dict "name" (printf "root-%d" $index)) $more.volume | toJson }}
{{- end }}
{{- range (index . 1).extraVolumes }}
- {{ toJson . }}
{{- end }}
{{- if $root.Values.security.enabled }}
{{- $secrets := dict "tls" (include "halfstep.tlsSecret" $root) "tokens" (include "halfstep.tokenSecret" $root) }}
{{- range $name, $keys := last . }}
- name: {{ $name }}
  secret:
    secretName: {{ get $secrets $name }}
    defaultMode: 0440
    {{- with $keys }}
    items:
      {{- range . }}
      - {key: {{ . }}, path: {{ . }}}
      {{- end }}
    {{- end }}
{{- end }}
{{- end }}
{{- end }}
