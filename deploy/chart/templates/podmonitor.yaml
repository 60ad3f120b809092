{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (include "devplug.labels" . | fromYaml) .Values.podMonitor.labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "devplug.labels" . | nindent 6 }}
  podMetricsEndpoints: [{port: metrics}]
{{- end }}
