apiVersion: 1
providers:
  - name: lighthouse
    type: file
    options:
      path: /etc/grafana/dashboards
