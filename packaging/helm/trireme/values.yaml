# docs/kubernetes.md explains these.

# Required. The image that you built from the project's Dockerfile, such as registry.example/trireme:1.
image: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# Required. A hub id, or a folder on one of `volumes`.
model: ""
# More flags of `trireme serve`, a word in each entry, such as [-tp, 8].
args: []
env: []

# Servers behind the Service. Each has a whole copy of the model.
replicas: 1
# Pods of each server. More than one makes a LeaderWorkerSet, whose controller must be installed.
nodes: 1
# GPUs of each pod. With 0 the server runs on CPUs.
gpus: 1
# More of each pod's requests and limits, such as memory or RDMA devices.
resources: {}
# The size of /dev/shm, which MPI and NCCL use within a node. What they use counts as the pod's memory.
sharedMemory: 8Gi

secrets:
  # A Secret of yours, with the entries api-key, link-token (for several nodes) and optionally hf-token.
  # Without one the chart makes a Secret, with a random key and token that an upgrade keeps.
  existing: ""
  apiKey: ""
  hfToken: ""
# Whether requests need the API key.
requireApiKey: true

cache:
  # A PersistentVolumeClaim of yours. Without one the chart makes a claim, which `helm uninstall` leaves.
  existingClaim: ""
  size: 200Gi
  storageClass: ""
  # false gives each pod an empty folder instead, so each new pod downloads the model again.
  persistent: true

service:
  type: ClusterIP
  port: 8000
  annotations: {}

metrics:
  # Serve /metrics without the key.
  public: false
  serviceMonitor:
    # Needs the Prometheus Operator.
    enabled: false
    interval: 15s
    labels: {}

# With several nodes: only this release's pods may reach any port but the HTTP one.
networkPolicy: true

# How long a pod may take to answer its first probe, which on one node includes the download.
startupSeconds: 21600
# How long running requests may go on after a pod is told to stop.
shutdownSeconds: 300

podAnnotations: {}
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 1000
  fsGroup: 1000
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault
securityContext:
  allowPrivilegeEscalation: false
  capabilities:
    drop: [ALL]
runtimeClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
volumes: []
volumeMounts: []
