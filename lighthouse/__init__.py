"""Lighthouse, a coordination service for fault-tolerant training. Its interfaces are the command and the REST API."""
