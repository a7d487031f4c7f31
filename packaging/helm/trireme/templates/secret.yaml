{{- $secrets := .Values.secrets }}
{{- if and $secrets.existing (or $secrets.apiKey $secrets.hfToken) }}
{{- fail "secrets.apiKey and secrets.hfToken would be ignored; put them in the Secret that secrets.existing names" }}
{{- end }}
{{- if not $secrets.existing }}
{{- $old := (lookup "v1" "Secret" .Release.Namespace (include "trireme.name" .)).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "trireme.name" . }}
  labels:
    {{- include "trireme.labels" . | nindent 4 }}
data:
  api-key: {{ coalesce (b64enc $secrets.apiKey) (get $old "api-key") (randAlphaNum 48 | b64enc) | quote }}
  link-token: {{ coalesce (get $old "link-token") (randAlphaNum 48 | b64enc) | quote }}
  {{- with $secrets.hfToken }}
  hf-token: {{ b64enc . | quote }}
  {{- end }}
{{- end }}
