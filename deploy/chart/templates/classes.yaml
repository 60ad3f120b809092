{{- range .Values.deviceClasses }}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: {{ quote . }}
  labels: {{- include "devplug.labels" $ | nindent 4 }}
spec:
  selectors: [{cel: {expression: 'device.driver == "{{ . }}"'}}]
{{- end }}
