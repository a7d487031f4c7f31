{{- if gt (int .Values.nodes) 1 }}
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  {{- /* Its controller makes a Service of the same name, so this must differ from ours. */}}
  name: {{ include "trireme.name" . }}-nodes
  labels:
    {{- include "trireme.labels" . | nindent 4 }}
spec:
  replicas: {{ int .Values.replicas }}
  {{- /* The leader is not ready until its workers have joined. */}}
  startupPolicy: LeaderCreated
  leaderWorkerTemplate:
    size: {{ int .Values.nodes }}
    {{- /* A worker that restarts rejoins, while the leader keeps its streams. */}}
    restartPolicy: None
    leaderTemplate:
      {{- include "trireme.pod" (dict "root" . "serves" true) | nindent 6 }}
    workerTemplate:
      {{- include "trireme.pod" (dict "root" . "serves" false) | nindent 6 }}
{{- end }}
