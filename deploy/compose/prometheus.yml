global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files: [alerts.yml]

scrape_configs:
  # Each instance, not the proxy: request and Redis metrics are an instance's own.
  - job_name: lighthouse
    authorization:
      credentials_file: /secrets/client/token
    static_configs:
      - targets: ["lighthouse-a:29510", "lighthouse-b:29510"]
