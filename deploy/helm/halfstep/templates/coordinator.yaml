{{- $values := .Values.coordinator -}}
{{- $grace := include "halfstep.largest" (list . "gracePeriodSeconds") | int -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "halfstep.metadata" (list . "coordinator") | nindent 2 }}
  annotations: {{ toJson $values.service.annotations }}
spec:
  type: {{ $values.service.type }}
  # Its wait for the workers begins when it starts, and not when a probe has noticed that.
  publishNotReadyAddresses: true
  selector:
    {{- include "halfstep.coordinators" . | nindent 4 }}
  ports:
    - {name: grpc, port: {{ $values.service.port }}, targetPort: grpc}
    - {name: web, port: {{ $values.service.webPort | default 7422 }}, targetPort: web, appProtocol: {{ ternary "https" "http" .Values.security.enabled }}}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "halfstep.metadata" (list . "coordinator") | nindent 2 }}
spec:
  replicas: 1
  serviceName: {{ include "halfstep.name" . }}-coordinator
  # So that an upgrade also replaces a pod that never became ready.
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "halfstep.coordinators" . | nindent 6 }}
  template:
    metadata:
      {{- include "halfstep.podMetadata" (list $values (include "halfstep.coordinators" .)) | nindent 6 }}
    spec:
      {{- include "halfstep.pod" (list . $values) | nindent 6 }}
      # On SIGTERM it checkpoints the running jobs, so that an upgrade loses no step.
      terminationGracePeriodSeconds: {{ $grace }}
      containers:
        - name: coordinator
          {{- include "halfstep.container" (list . $values "metrics") | nindent 10 }}
          command: [halfstep-coordinator]
          args:
            - --listen=0.0.0.0:7420
            - --metrics=0.0.0.0:7421
            - --web=0.0.0.0:7422
            - --state-dir=/var/lib/halfstep
            - --volume=/data
            - --data-root=/data
            - --group-writable
            {{- range .Values.dataRoots }}
            - {{ printf "--data-root=%s" .mountPath | quote }}
            {{- end }}
            {{- with (.Values.objectStorage).archive }}
            - {{ printf "--archive=%s" . | quote }}
            {{- end }}
            {{- range (.Values.objectStorage).dataRemotes }}
            - {{ printf "--data-remote=%s" . | quote }}
            {{- end }}
            {{- range $owner, $most := .Values.security.ownerWorkers }}
            - {{ printf "--owner-workers=%s=%d" $owner (int $most) | quote }}
            {{- end }}
            {{- range $owner, $most := .Values.security.ownerPriority }}
            - {{ printf "--owner-priority=%s=%d" $owner (int $most) | quote }}
            {{- end }}
            - --heartbeat-timeout={{ int $values.heartbeatTimeoutSeconds }}
            - --reconnect-timeout={{ int $values.reconnectTimeoutSeconds }}
            - --drain-timeout={{ max 1 (sub $grace 10) }}
            - --rate-limit={{ int .Values.security.callsPerSecond }}
            - --log-format={{ .Values.logFormat }}
            {{- if .Values.security.enabled }}
            - --tls-cert=/etc/halfstep/tls/tls.crt
            - --tls-key=/etc/halfstep/tls/tls.key
            - --token-dir=/etc/halfstep/tokens
            {{- else }}
            - --insecure
            {{- end }}
          env:
            # NVIDIA's bases ask for every GPU of the node.
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
            - {name: HOME, value: /tmp}
            {{- range $values.env }}
            - {{ toJson . }}
            {{- end }}
          {{- with (.Values.objectStorage).secret }}
          envFrom: [{secretRef: {name: {{ quote . }}}}]
          {{- end }}
          ports:
            - {name: grpc, containerPort: 7420}
            - {name: metrics, containerPort: 7421}
            - {name: web, containerPort: 7422}
          resources: {{ toJson $values.resources }}
          volumeMounts:
            - {name: state, mountPath: /var/lib/halfstep}
            {{- include "halfstep.mounts" (list . $values) | nindent 12 }}
      volumes:
        {{- include "halfstep.volumes" (list . $values (dict "tls" (list "tls.crt" "tls.key") "tokens" list)) | nindent 8 }}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $values.storage.storageClass }}
        storageClassName: {{ . | quote }}
        {{- end }}
        resources:
          requests: {storage: {{ $values.storage.size }}}
