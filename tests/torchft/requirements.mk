TORCHFT_RELEASE := torchft==0.2.0
TORCHFT_NIGHTLY := torchft-nightly==2026.10.26
# Neither imports with the current OpenTelemetry.
TORCHFT_PINS := opentelemetry-sdk==1.39.1 opentelemetry-exporter-otlp-proto-http==1.39.1
