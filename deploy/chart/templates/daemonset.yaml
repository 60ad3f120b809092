{{- $needs := include "devplug.needs" . | fromJson }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "devplug.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "devplug.labels" . | nindent 6 }}
  updateStrategy: {{ include "devplug.updateStrategy" . }}
  template:
    metadata:
      labels: {{- merge (include "devplug.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      serviceAccountName: {{ .Release.Name | quote }}
      automountServiceAccountToken: {{ not (empty $needs.rules) }}
      {{- if $needs.hostNetwork }}
      hostNetwork: true
      {{- end }}
      {{- range $key := list "priorityClassName" "runtimeClassName" "imagePullSecrets" "nodeSelector" "affinity" "tolerations" }}
      {{- with get $.Values $key }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      containers:
        - name: devplug
          image: {{ .Values.image | quote }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          args:
            - serve
            - --config=/etc/devplug/config.yaml
            - --target={{ .Values.target }}
            - --listen=:{{ .Values.port }}
            {{- if .Values.nodeGroups }}
            - --node-groups
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: DEVPLUG_KUBELET_DIR, value: {{ quote .Values.kubeletDir }}}
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            {{- if not (hasKey .Values.config "nvidia") }}
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
            {{- else if $needs.mig }}
            - {name: NVIDIA_MIG_MONITOR_DEVICES, value: all}
            {{- end }}
            {{- range .Values.extraEnv }}
            - {{ toJson . }}
            {{- end }}
          ports: [{name: metrics, containerPort: {{ .Values.port }}}]
          readinessProbe: {httpGet: {path: /readyz, port: metrics}, periodSeconds: 2, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: /healthz, port: metrics}, timeoutSeconds: 5, failureThreshold: 6}
          resources: {{ toJson .Values.resources }}
          terminationMessagePath: /termination-log  # not in the host's /dev
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            readOnlyRootFilesystem: true
            {{- if $needs.privileged }}
            privileged: true
            {{- else }}
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seLinuxOptions: {type: spc_t}  # to reach the kubelet's sockets
            seccompProfile: {type: RuntimeDefault}
            {{- end }}
          volumeMounts:
            - {name: config, mountPath: /etc/devplug, readOnly: true}
            {{- range $index, $path := keys $needs.paths | sortAlpha }}
            - name: host-{{ $index }}
              {{- /* devplug looks for device-plugins in kubeletDir, wherever the host has it. */}}
              mountPath: {{ quote (ternary (print (clean $.Values.kubeletDir) "/device-plugins") $path (eq $path (include "devplug.devicePluginsDir" $))) }}
              {{- if eq (get $needs.paths $path) "ro" }}
              readOnly: true
              {{- if semverCompare ">=1.31-0" $.Capabilities.KubeVersion.Version }}
              recursiveReadOnly: IfPossible
              {{- end }}
              {{- end }}
            {{- end }}
      volumes:
        - {name: config, configMap: {name: {{ .Release.Name | quote }}}}
        {{- range $index, $path := keys $needs.paths | sortAlpha }}
        {{- $type := get (dict "made" "DirectoryOrCreate" "file" "File" "dir" "Directory") (get $needs.paths $path) }}
        - {name: host-{{ $index }}, hostPath: {path: {{ quote $path }}{{ with $type }}, type: {{ . }}{{ end }}}}
        {{- end }}
