{{/* Short, because a LeaderWorkerSet adds to it for its pods' names and labels. */}}
{{- define "trireme.name" -}}
{{- $name := contains "trireme" .Release.Name | ternary .Release.Name (printf "%s-trireme" .Release.Name) -}}
{{- if gt (len $name) 36 -}}
{{- printf "%s-%s" (trunc 29 $name) (sha256sum $name | trunc 6) -}}
{{- else -}}
{{- $name -}}
{{- end -}}
{{- end }}

{{- define "trireme.labels" -}}
app.kubernetes.io/name: trireme
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* The pods that serve HTTP. */}}
{{- define "trireme.serverLabels" -}}
{{ include "trireme.labels" . }}
app.kubernetes.io/component: server
{{- end }}

{{- define "trireme.secretName" -}}
{{ .Values.secrets.existing | default (include "trireme.name" .) | quote }}
{{- end }}
