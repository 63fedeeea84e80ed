{{- range $values := include "halfstep.pools" . | fromJsonArray }}
{{- $resources := deepCopy $values.resources -}}
{{- if eq $values.device "cuda" -}}
{{- $resources = mergeOverwrite $resources (dict "limits" (dict $values.gpuResource (int $values.perPod))) -}}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "halfstep.metadata" (list $ $values.component) | nindent 2 }}
spec:
  replicas: {{ int $values.replicas }}
  # A new pod needs the GPUs of an old one.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  progressDeadlineSeconds: {{ add 600 (int $values.gracePeriodSeconds) }}
  selector:
    matchLabels:
      {{- include "halfstep.workers" (list $ $values) | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "halfstep.workers" (list $ $values) | nindent 8 }}
      annotations: {{ toJson $values.podAnnotations }}
    spec:
      {{- include "halfstep.pod" (list $ $values) | nindent 6 }}
      terminationGracePeriodSeconds: {{ int $values.gracePeriodSeconds }}
      containers:
        - name: worker
          {{- include "halfstep.container" (list $ $values "metrics-0") | nindent 10 }}
          command: [halfstep-worker]
          args:
            - --coordinator={{ include "halfstep.name" $ }}-coordinator.{{ $.Release.Namespace }}.svc:{{ $.Values.coordinator.service.port }}
            - --processes={{ int $values.perPod }}
            - --device={{ $values.device }}
            {{- with $values.threads }}
            - --threads={{ int . }}
            {{- end }}
            {{- with $values.engine }}
            - --engine={{ . }}
            {{- end }}
            {{- if $values.allowDownloads }}
            - --allow-downloads
            {{- end }}
            {{- if $values.trustRemoteCode }}
            - --trust-remote-code
            {{- end }}
            - --name=$(POD_NAME)
            - --node=$(NODE_NAME)
            - --advertise-host=$(POD_IP)
            - --metrics=0.0.0.0:7430
            - --group-writable
            - --drain-timeout={{ int $values.gracePeriodSeconds }}
            - --log-format={{ $.Values.logFormat }}
            {{- if $.Values.security.enabled }}
            - --ca-file=/etc/halfstep/tls/ca.crt
            - --token-file=/etc/halfstep/tokens/worker
            {{- end }}
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            # Both pools share it. No job can name a hidden folder.
            - {name: HF_HOME, value: /data/.cache/huggingface}
            {{- if $values.engine }}
            - {name: HOME, value: /tmp}
            {{- end }}
            {{- with $values.hubTokenSecret }}
            - {name: HF_TOKEN, valueFrom: {secretKeyRef: {name: {{ quote . }}, key: token}}}
            {{- end }}
            {{- if eq $values.device "cuda" }}
            - {name: CUDA_CACHE_PATH, value: /tmp/cuda}
            {{- range $key, $value := $values.nccl }}
            - {name: NCCL_{{ trimPrefix "NCCL_" $key }}, value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}}
            {{- end }}
            {{- else }}
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
            {{- end }}
            {{- range $values.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            {{- range until (int $values.perPod) }}
            - {name: metrics-{{ . }}, containerPort: {{ add 7430 . }}}
            {{- end }}
          resources: {{ toJson $resources }}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            {{- include "halfstep.mounts" $ | nindent 12 }}
      volumes:
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: {{ $values.sharedMemory }}}
        {{- include "halfstep.volumes" (list $ (dict "tls" (list "ca.crt") "tokens" (list "worker"))) | nindent 8 }}
{{- if $.Values.podDisruptionBudget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "halfstep.metadata" (list $ $values.component) | nindent 2 }}
spec:
  maxUnavailable: {{ $.Values.podDisruptionBudget.maxUnavailable }}
  selector:
    matchLabels:
      {{- include "halfstep.workers" (list $ $values) | nindent 6 }}
{{- end }}
{{- end }}
