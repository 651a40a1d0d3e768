"""The fronts: REST routes, access control, metrics, the dashboard and the torchft gRPC service."""
