# Two nodes of eight GPUs, with kube-prometheus-stack installed as the release "prometheus".

workers:
  replicas: 2
  perPod: 8
  sharedMemory: 16Gi
  resources:
    requests: {cpu: "32", memory: 256Gi}

monitoring:
  podMonitor: {enabled: true, labels: {release: prometheus}}
  rules: {enabled: true, labels: {release: prometheus}}
  dashboards: {enabled: true}
