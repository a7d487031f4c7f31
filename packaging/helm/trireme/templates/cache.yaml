{{- if and .Values.cache.persistent (not .Values.cache.existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "trireme.name" . }}
  labels:
    {{- include "trireme.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [{{ gt (max .Values.replicas .Values.nodes) 1 | ternary "ReadWriteMany" "ReadWriteOnce" }}]
  {{- with .Values.cache.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ toJson .Values.cache.size }}
{{- end }}
