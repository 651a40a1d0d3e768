apiVersion: v1
kind: Service
metadata:
  name: {{ include "lighthouse.name" . }}
  labels: {{- include "lighthouse.labels" (list $ "server") | nindent 4 }}
  annotations: {{- toYaml .Values.service.annotations | nindent 4 }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "lighthouse.selector" (list $ "server") | nindent 4 }}
  ports:
    - {name: api, port: {{ .Values.service.port }}, targetPort: api}
{{- if .Values.torchft.enabled }}
---
# Apart from the API's Service, so that a load balancer never exposes the port that takes no token.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "lighthouse.name" . }}-torchft
  labels: {{- include "lighthouse.labels" (list $ "torchft") | nindent 4 }}
spec:
  selector: {{- include "lighthouse.selector" (list $ "server") | nindent 4 }}
  ports:
    - {name: torchft, port: {{ .Values.torchft.port }}, targetPort: torchft}
{{- end }}
