apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "devplug.labels" . | nindent 4 }}
data:
  config.yaml: | {{- toYaml .Values.config | nindent 4 }}
