apiVersion: v1
kind: Pod
metadata:
  name: modem
spec:
  containers:
    - name: main
      image: busybox
      command: [sh, -c, "ls -l /dev/modem && sleep 3600"]
      resources:
        limits:
          example.com/modem: 1
