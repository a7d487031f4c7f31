{{- /* Open MPI and NCCL open ports between the nodes that ask for no secret. */}}
{{- if and .Values.networkPolicy (gt (int .Values.nodes) 1) }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "trireme.name" . }}
  labels:
    {{- include "trireme.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "trireme.labels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              {{- include "trireme.labels" . | nindent 14 }}
    - ports:
        - port: http
{{- end }}
