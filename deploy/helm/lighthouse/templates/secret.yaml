{{- if not .Values.auth.existingSecret }}
{{- $name := include "lighthouse.name" . }}
{{- /* What the cluster holds wins, so an upgrade keeps generated tokens and rotated ones alike. */}}
{{- $data := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
{{- $token := get $data "token" | default (randAlphaNum 40 | b64enc) }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "lighthouse.labels" (list $ "server") | nindent 4 }}
data:
  token: {{ $token | quote }}
  accepted-tokens: {{ get $data "accepted-tokens" | default $token | quote }}
  admin-token: {{ get $data "admin-token" | default (randAlphaNum 40 | b64enc) | quote }}
  redis-password: {{ get $data "redis-password" | default (randAlphaNum 40 | b64enc) | quote }}
{{- end }}
