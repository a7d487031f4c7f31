{{- if eq (int .Values.nodes) 1 }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "trireme.name" . }}
  labels:
    {{- include "trireme.labels" . | nindent 4 }}
spec:
  replicas: {{ int .Values.replicas }}
  progressDeadlineSeconds: {{ add .Values.startupSeconds 600 }}
  {{- /* A new pod takes the old one's GPUs, so that an update needs no spare ones. */}}
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels:
      {{- include "trireme.serverLabels" . | nindent 6 }}
  template:
    {{- include "trireme.pod" (dict "root" . "serves" true) | nindent 4 }}
{{- end }}
