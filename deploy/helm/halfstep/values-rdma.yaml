# InfiniBand or RoCE, on top of values-gpu.yaml. The image has the verbs libraries.

workers:
  resources:
    limits:
      rdma/rdma_shared_device_a: 1  # By the name that your RDMA device plugin gives it.
  nccl:
    IB_HCA: mlx5
  # RDMA pins memory. If the nodes' container runtime has no memlock limit, which `halfstep doctor`
  # shows, delete from here on, and the pods stay within the `restricted` Pod Security level.
  capabilities: [IPC_LOCK]
  # Kubernetes gives an added capability only to root. This needs the `privileged` level.
  podSecurityContext:
    runAsNonRoot: false
    runAsUser: 0
