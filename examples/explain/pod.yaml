apiVersion: batch/v1
kind: Job
metadata:
  name: training
spec:
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: main
          image: busybox
          resources:
            limits: {cpu: 8, memory: 16Gi, example.com/gpu: 3}
