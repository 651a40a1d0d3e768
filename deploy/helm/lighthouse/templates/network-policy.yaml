{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "lighthouse.name" . }}
  labels: {{- include "lighthouse.labels" (list $ "server") | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "lighthouse.selector" (list $ "server") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 29510}]
      from: {{- toYaml .Values.networkPolicy.from | nindent 8 }}
    {{- if .Values.torchft.enabled }}
    - ports: [{port: {{ .Values.torchft.port }}}]
      from: {{- toYaml .Values.torchft.from | nindent 8 }}
    {{- end }}
{{- if include "lighthouse.bundlesRedis" . }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "lighthouse.name" . }}-redis
  labels: {{- include "lighthouse.labels" (list $ "redis") | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "lighthouse.selector" (list $ "redis") | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{port: 6379}]
      from:
        - podSelector:
            matchLabels: {{- include "lighthouse.selector" (list $ "server") | nindent 14 }}
{{- end }}
{{- else if .Values.torchft.enabled }}
{{- fail "torchft.enabled needs networkPolicy.enabled: the torchft port takes no token, so nothing else would guard it" }}
{{- end }}
