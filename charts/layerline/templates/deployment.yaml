{{- $images := .Values.images }}
{{- $operator := required "set images.operator to the image built from operator/Dockerfile" $images.operator }}
{{- $shard := required "set images.shard to the image built from shard_image/Dockerfile" $images.shard }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "layerline.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "layerline.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels: {{- include "layerline.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "layerline.labels" . | nindent 8 }}
      annotations: {{- toYaml .Values.podAnnotations | nindent 8 }}
    spec:
      serviceAccountName: {{ include "layerline.name" . }}
      # Every flag is also a LAYERLINE_* variable, which a Service named layerline would set.
      enableServiceLinks: false
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      nodeSelector: {{- toYaml .Values.nodeSelector | nindent 8 }}
      tolerations: {{- toYaml .Values.tolerations | nindent 8 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "layerline.selector" . | nindent 14 }}
      {{- with $images.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: operator
          image: {{ quote $operator }}
          {{- with $images.pullPolicy }}
          imagePullPolicy: {{ . }}
          {{- end }}
          args:
            - operator
            - --health-port=8081
            - --metrics-port=8082
            - {{ print "--operator-image=" $operator | quote }}
            - {{ print "--shard-image=" $shard | quote }}
            {{- with $images.gpuShard }}
            - {{ print "--gpu-shard-image=" . | quote }}
            {{- end }}
            {{- with $images.rocmShard }}
            - {{ print "--rocm-shard-image=" . | quote }}
            {{- end }}
            {{- with .Values.gpuRuntimeClassName }}
            - {{ print "--gpu-runtime-class=" . | quote }}
            {{- end }}
            {{- if .Values.autoUpdate }}
            - --auto-update
            {{- end }}
            - --log-format={{ .Values.logFormat }}
            {{- range $value := list "sourceHosts" "images" "podTemplateFields" }}
            {{- $allowed := index $.Values.restrictions $value }}
            {{- if kindIs "slice" $allowed }}
            - {{ print "--" (kebabcase $value) "=" (join "," $allowed) | quote }}
            {{- end }}
            {{- end }}
            {{- if .Values.restrictions.hostAccess }}
            - --host-access
            {{- end }}
            {{- with .Values.watchNamespace }}
            - --namespace={{ . }}
            {{- end }}
            {{- with $images.pullPolicy }}
            - --image-pull-policy={{ . }}
            {{- end }}
            {{- range $images.pullSecrets }}
            - --image-pull-secret={{ . }}
            {{- end }}
          env:
            # kopf looks up the user's name, which fails for a uid that the platform assigns.
            - {name: USER, value: layerline}
          ports:
            - {name: health, containerPort: 8081}
            - {name: metrics, containerPort: 8082}
          startupProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            timeoutSeconds: 10
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
