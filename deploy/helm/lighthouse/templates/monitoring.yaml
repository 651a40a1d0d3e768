{{- $name := include "lighthouse.name" . }}
{{- $monitoring := .Values.monitoring }}
{{- $labels := include "lighthouse.labels" (list $ "monitoring") | fromYaml }}
{{- if include "lighthouse.monitors" (list $ "ServiceMonitor" $monitoring.serviceMonitor) }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  labels: {{- merge dict $monitoring.labels $labels | toYaml | nindent 4 }}
spec:
  # The alert rules look for job="lighthouse", whatever the release is called.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {{- include "lighthouse.selector" (list $ "server") | nindent 6 }}
  endpoints:
    - port: api
      scheme: {{ include "lighthouse.scheme" . }}
      interval: {{ $monitoring.interval }}
      {{- if not $monitoring.publicMetrics }}
      authorization:
        credentials: {name: {{ include "lighthouse.secretName" . | quote }}, key: token}
      {{- end }}
      {{- if .Values.tls.secretName }}
      tlsConfig:
        serverName: {{ include "lighthouse.hostname" . }}
        {{- with .Values.tls.caKey }}
        ca:
          secret: {name: {{ quote $.Values.tls.secretName }}, key: {{ quote . }}}
        {{- end }}
      {{- end }}
{{- end }}
{{- if include "lighthouse.monitors" (list $ "PrometheusRule" $monitoring.prometheusRule) }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels: {{- merge dict $monitoring.labels $labels | toYaml | nindent 4 }}
spec: {{- .Files.Get "files/alerts.yml" | required "the chart lacks files/alerts.yml" | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  labels: {{- merge dict $monitoring.dashboardLabels $labels | toYaml | nindent 4 }}
data:
  lighthouse.json: {{ .Files.Get "files/grafana-dashboard.json" | toJson }}
{{- end }}
