apiVersion: v1
kind: Pod
metadata: {name: fuse}
spec:
  restartPolicy: Never
  containers:
    - name: main
      image: busybox
      command: [ls, -l, /dev/fuse]
      resources: {limits: {example.com/fuse: 1}}
