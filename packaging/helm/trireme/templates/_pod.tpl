{{/* A pod's template, from (dict "root" $ "serves" BOOL). All pods run the same command; one that does not
serve is a LeaderWorkerSet's worker, which finds its rank and its leader in the variables LWS_*. */}}
{{- define "trireme.pod" -}}
{{- $root := .root }}
{{- $values := $root.Values -}}
metadata:
  labels:
    {{- include "trireme.labels" $root | nindent 4 }}
    app.kubernetes.io/component: {{ .serves | ternary "server" "worker" }}
  {{- with $values.podAnnotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  automountServiceAccountToken: false
  {{- /* A Service named trireme would set variables that start with TRIREME_. */}}
  enableServiceLinks: false
  terminationGracePeriodSeconds: {{ add $values.shutdownSeconds 30 }}
  securityContext: {{ toJson $values.podSecurityContext }}
  {{- range $key := list "imagePullSecrets" "runtimeClassName" "nodeSelector" "tolerations" "affinity" }}
  {{- with get $values $key }}
  {{ $key }}: {{ toJson . }}
  {{- end }}
  {{- end }}
  containers:
    - name: trireme
      image: {{ $values.image | quote }}
      imagePullPolicy: {{ $values.imagePullPolicy }}
      command: [tini, "--", trireme, serve]
      args:
        - {{ $values.model | quote }}
        - --host=0.0.0.0
        - --port=8000
        - --device={{ gt (int $values.gpus) 0 | ternary "cuda" "cpu" }}
        - --shutdown-timeout={{ int $values.shutdownSeconds }}
        {{- if $values.metrics.public }}
        - --public-metrics
        {{- end }}
        {{- range $values.args }}
        {{- /* Helm would print a large number as 1.01e+06. */}}
        - {{ kindIs "string" . | ternary . (toJson .) | toJson }}
        {{- end }}
      env:
        - name: HF_HOME
          value: /cache
        - name: HF_TOKEN
          valueFrom:
            secretKeyRef: {name: {{ include "trireme.secretName" $root }}, key: hf-token, optional: true}
        {{- if $values.requireApiKey }}
        - name: TRIREME_API_KEY
          valueFrom:
            secretKeyRef: {name: {{ include "trireme.secretName" $root }}, key: api-key}
        {{- end }}
        {{- if gt (int $values.nodes) 1 }}
        - name: TRIREME_LINK_TOKEN
          valueFrom:
            secretKeyRef: {name: {{ include "trireme.secretName" $root }}, key: link-token}
        {{- end }}
        {{- range $values.env }}
        - {{ toJson . }}
        {{- end }}
      {{- $resources := deepCopy $values.resources }}
      {{- if gt (int $values.gpus) 0 }}
      {{- $resources = merge $resources (dict "limits" (dict "nvidia.com/gpu" (int $values.gpus))) }}
      {{- end }}
      resources: {{ toJson $resources }}
      securityContext: {{ toJson $values.securityContext }}
      {{- if .serves }}
      ports:
        - {name: http, containerPort: 8000}
      {{- /* /health is 503 during a load or a recovery, so it may only decide who gets traffic. */}}
      startupProbe:
        httpGet: {path: /v2/health/live, port: http}
        periodSeconds: 2
        failureThreshold: {{ div (add $values.startupSeconds 1) 2 }}
      livenessProbe:
        httpGet: {path: /v2/health/live, port: http}
        periodSeconds: 10
        timeoutSeconds: 5
        failureThreshold: 6
      readinessProbe:
        httpGet: {path: /health, port: http}
        periodSeconds: 2
        timeoutSeconds: 5
      {{- end }}
      volumeMounts:
        - {name: cache, mountPath: /cache}
        - {name: shared-memory, mountPath: /dev/shm}
        {{- range $values.volumeMounts }}
        - {{ toJson . }}
        {{- end }}
  volumes:
    - name: cache
      {{- if or $values.cache.existingClaim $values.cache.persistent }}
      persistentVolumeClaim:
        claimName: {{ $values.cache.existingClaim | default (include "trireme.name" $root) | quote }}
      {{- else }}
      emptyDir: {}
      {{- end }}
    - name: shared-memory
      emptyDir: {medium: Memory, sizeLimit: {{ toJson $values.sharedMemory }}}
    {{- range $values.volumes }}
    - {{ toJson . }}
    {{- end }}
{{- end }}
