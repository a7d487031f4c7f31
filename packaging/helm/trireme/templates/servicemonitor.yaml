{{- $monitor := .Values.metrics.serviceMonitor }}
{{- if $monitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "trireme.name" . }}
  labels: {{ merge (include "trireme.labels" . | fromYaml) $monitor.labels | toJson }}
spec:
  selector:
    matchLabels:
      {{- include "trireme.serverLabels" . | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: {{ $monitor.interval | quote }}
      {{- if and .Values.requireApiKey (not .Values.metrics.public) }}
      authorization:
        credentials: {name: {{ include "trireme.secretName" . }}, key: api-key}
      {{- end }}
{{- end }}
