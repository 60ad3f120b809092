{{- with (include "devplug.needs" . | fromJson).rules }}
{{- $role := printf "%s-%s" $.Release.Namespace $.Release.Name | quote }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $.Release.Name | quote }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "devplug.labels" $ | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $role }}
  labels: {{- include "devplug.labels" $ | nindent 4 }}
rules: {{- toYaml . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $role }}
  labels: {{- include "devplug.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $role }}}
subjects: [{kind: ServiceAccount, name: {{ $.Release.Name | quote }}, namespace: {{ $.Release.Namespace | quote }}}]
{{- end }}
