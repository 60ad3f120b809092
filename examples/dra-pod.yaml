apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: one-camera}
spec:
  spec:
    devices:
      requests: [{name: camera, exactly: {deviceClassName: camera.example.com}}]
---
apiVersion: v1
kind: Pod
metadata: {name: camera}
spec:
  restartPolicy: Never
  resourceClaims: [{name: camera, resourceClaimTemplateName: one-camera}]
  containers:
    - name: main
      image: busybox
      command: [sh, -c, echo /dev/video*]
      resources: {claims: [{name: camera}]}
