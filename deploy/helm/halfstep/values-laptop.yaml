# CPUs on a cluster of one node, such as kind, minikube or Docker Desktop's.

logFormat: text

volume:
  accessMode: ReadWriteOnce  # The pods of one node can share it.
  size: 10Gi

coordinator:
  storage: {size: 1Gi}
  resources:
    requests: {cpu: 100m, memory: 128Mi}

workers:
  perPod: 2
  device: cpu
  threads: 1
  gracePeriodSeconds: 120
  sharedMemory: 64Mi
  resources:
    requests: {cpu: 500m, memory: 512Mi}
