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
  {{- if not ($values.autoscaling).enabled }}
  replicas: {{ int $values.replicas }}
  {{- end }}
  # A new pod needs the GPUs of an old one.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  progressDeadlineSeconds: {{ add 600 (int $values.gracePeriodSeconds) }}
  selector:
    matchLabels:
      {{- include "halfstep.workers" (list $ $values) | nindent 6 }}
  template:
    metadata:
      {{- include "halfstep.podMetadata" (list $values (include "halfstep.workers" (list $ $values))) | nindent 6 }}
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
            {{- if ne $values.engine "native" }}
            - --engine={{ $values.engine }}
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
            # All pools share it. No job can name a hidden folder.
            - {name: HF_HOME, value: /data/.cache/huggingface}
            {{- if ne $values.engine "native" }}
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
            {{- include "halfstep.mounts" (list $ $values) | nindent 12 }}
      volumes:
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: {{ $values.sharedMemory }}}
        {{- include "halfstep.volumes" (list $ $values (dict "tls" (list "ca.crt") "tokens" (list "worker"))) | nindent 8 }}
{{- if ($values.autoscaling).enabled }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "halfstep.metadata" (list $ $values.component) | nindent 2 }}
spec:
  scaleTargetRef: {name: {{ include "halfstep.name" $ }}-{{ $values.component }}}
  minReplicaCount: 0
  maxReplicaCount: {{ $values.autoscaling.maxReplicas | default 1 | int }}
  triggers:
    - type: prometheus
      metadata:
        serverAddress: {{ required "autoscaling.prometheus is required: the address of a Prometheus server" $values.autoscaling.prometheus | quote }}
        query: max(halfstep_workers_wanted{namespace="{{ $.Release.Namespace }}", pod="{{ include "halfstep.name" $ }}-coordinator-0", engine="{{ $values.engine }}"})
        threshold: {{ int $values.perPod | quote }}
        # While the coordinator is away, the pods hold steps that are in no checkpoint.
        ignoreNullValues: "false"
{{- end }}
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
