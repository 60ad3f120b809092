# devplug is on no registry: build the Containerfile, and push it to your own.
image: devplug:0.1.0
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# kubelet, for the device plugin API, or dra.
target: kubelet
# devplug's config. Its sections decide which rights and host paths the pod gets.
config: {}
# DRA: the DeviceClasses to create, such as camera.example.com. `devplug classes` prints the names.
deviceClasses: []
# Containers join the groups that own their device nodes, and so need not be root.
nodeGroups: false

kubeletDir: /var/lib/kubelet
# Empty means device-plugins in kubeletDir. A kubelet with --root-dir, as on k0s, keeps it in /var/lib/kubelet.
devicePluginsDir: ""
# Further host paths that the drivers read, such as [{path: /opt/firmware, readOnly: true}].
hostPaths: []
extraArgs: []
extraEnv: []
# Null means: only where a driver needs it.
privileged: null
hostNetwork: null
runtimeClassName: ""

# For probes and metrics.
port: 9808
podMonitor:
  enabled: false
  labels: {}

# Empty means one node at a time, with the new pod first where the two can serve side by side.
updateStrategy: {}
podLabels: {}
podAnnotations: {}
priorityClassName: system-node-critical
resources:
  requests: {cpu: 50m, memory: 64Mi}
  limits: {memory: 256Mi}
nodeSelector: {kubernetes.io/os: linux}
affinity: {}
tolerations: [{operator: Exists}]
