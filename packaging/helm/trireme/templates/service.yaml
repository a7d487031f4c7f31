apiVersion: v1
kind: Service
metadata:
  name: {{ include "trireme.name" . }}
  labels:
    {{- include "trireme.serverLabels" . | nindent 4 }}
  {{- with .Values.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "trireme.serverLabels" . | nindent 4 }}
  ports:
    - {name: http, port: {{ int .Values.service.port }}, targetPort: http}
