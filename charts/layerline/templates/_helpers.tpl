{{- define "layerline.name" -}}
{{ printf "%s-operator" .Release.Name | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "layerline.selector" -}}
app.kubernetes.io/name: layerline
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: operator
{{- end }}

{{- define "layerline.labels" -}}
{{ include "layerline.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "layerline.subjects" -}}
subjects:
  - kind: ServiceAccount
    name: {{ include "layerline.name" . }}
    namespace: {{ .Release.Namespace | quote }}
{{- end }}
