# The defaults are for one pod with one GPU. The values-*.yaml files beside this one are starting points.

image:
  repository: halfstep
  tag: ""  # The chart's appVersion. A tag of digits needs quotes, or --set-string.
  digest: ""  # As in sha256:0123...; it takes the place of the tag.
  pullPolicy: IfNotPresent
imagePullSecrets: []

logFormat: json

# For both kinds of pod, which write in each other's folders and so must share a group.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}

security:
  # TLS and tokens. Without them, whoever reaches the coordinator can run jobs and read the volume.
  enabled: true
  # Secrets of your own, in place of those that the chart makes once and keeps. A tool that renders
  # without the cluster, as Argo CD does, needs them.
  tlsSecret: ""    # With tls.crt, tls.key and ca.crt.
  tokenSecret: ""  # With viewer, submitter, worker, and submitter.NAME for each owner.
  # Owners for whom the chart makes a token, as in [ana, bo].
  submitters: []
  # The most workers and the highest priority of each owner, as in {ana: 16, "*": 8}.
  ownerWorkers: {}
  ownerPriority: {}
  # More DNS names and addresses for the certificate that the chart makes.
  extraNames: []
  extraAddresses: []
  callsPerSecond: 500  # For each token.

# Data, checkpoints and models. It is mounted at /data, and outlives the release.
volume:
  existingClaim: ""
  storageClass: ""
  accessMode: ReadWriteMany
  size: 500Gi

# More places that jobs may read, as in
#   - {mountPath: /datasets, volume: {persistentVolumeClaim: {claimName: datasets}}}
dataRoots: []

objectStorage:
  archive: ""      # An rclone path for a copy of each checkpoint and export, as in s3:bucket/halfstep.
  dataRemotes: []  # rclone paths under which jobs may read.
  secret: ""       # A Secret with rclone's variables, such as RCLONE_CONFIG_S3_TYPE, for the coordinator.

# For the web page. It needs `security`, and a controller that speaks HTTPS to the Service.
ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""  # For the host. If empty, the controller's default certificate.
  annotations:
    nginx.ingress.kubernetes.io/backend-protocol: HTTPS

coordinator:
  # For SQLite, which syncs often and so is best on a block device.
  storage: {storageClass: "", size: 10Gi}
  service: {type: ClusterIP, port: 7420, webPort: 7422, annotations: {}}
  heartbeatTimeoutSeconds: 10
  reconnectTimeoutSeconds: 60
  resources:
    requests: {cpu: 500m, memory: 256Mi}
    limits: {memory: 2Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}
  podLabels: {}
  priorityClassName: ""
  serviceAccountName: ""
  schedulerName: ""
  env: []
  extraVolumes: []
  extraVolumeMounts: []

# The native engine's.
workers:
  replicas: 1  # Pods.
  # In place of `replicas`, KEDA keeps as many pods as the jobs can use, and none while there is no
  # job. It reads halfstep_workers_wanted from this Prometheus, as in http://prometheus.monitoring:9090.
  autoscaling: {enabled: false, maxReplicas: 1, prometheus: ""}
  perPod: 1    # Worker processes, each with a GPU. Give a pod a whole node's, so that NCCL uses NVLink.
  device: cuda
  gpuResource: nvidia.com/gpu
  threads: 0   # For each worker on a CPU; 0 shares out the pod's limit.
  # Enough for one step and a checkpoint, and for the coordinator to restart meanwhile.
  gracePeriodSeconds: 600
  sharedMemory: 4Gi
  # Each key gets NCCL_ in front.
  nccl:
    DEBUG: WARN
    SOCKET_IFNAME: eth0
  env: []
  capabilities: []
  podSecurityContext: {}  # Overrides keys of the one above.
  runtimeClassName: ""
  # Beside the GPUs. A checkpoint is written in the background only if its copy fits in memory.
  resources:
    requests: {cpu: "2", memory: 8Gi}
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  affinity: {}
  podAnnotations: {}
  podLabels: {}
  priorityClassName: ""
  serviceAccountName: ""
  schedulerName: ""
  extraVolumes: []
  extraVolumeMounts: []

# The transformers engine's. Any key of `workers` can be given here too, and then replaces that key
# whole; the others are taken from there.
transformersWorkers:
  replicas: 0
  image:
    repository: ""  # As above.
    tag: ""         # The one above, with -transformers after it.
    digest: ""
  # Jobs may name models and data sets on the Hugging Face hub, which are then kept on the volume.
  allowDownloads: false
  # A Secret with the key `token`, for gated ones. Every submitter can use what the token opens.
  hubTokenSecret: ""
  # A model's folder may bring Python code. Every submitter can then run any code in these pods.
  trustRemoteCode: false

# More pools, by name. Each takes keys as transformersWorkers does, and `engine`, as in
#   spot: {replicas: 4, nodeSelector: {capacity: spot}}
workerPools: {}

# Gradients cross the network in the clear, so only workers may connect to workers.
networkPolicy:
  enabled: true
  # Who else may reach the coordinator's gRPC port and page. If empty: anyone while security is enabled, and
  # otherwise no one. `kubectl port-forward` is not affected.
  clients: []
  # Who may read the metrics, which have no authentication and show the names of jobs.
  scrapers:
    - namespaceSelector: {}

podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

monitoring:
  # These two need the Prometheus Operator, and the labels that its Prometheus selects by.
  podMonitor: {enabled: false, interval: 15s, labels: {}}
  rules: {enabled: false, labels: {}}
  # ConfigMaps for Grafana's sidecar.
  dashboards:
    enabled: false
    labels: {grafana_dashboard: "1"}
