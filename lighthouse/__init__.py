"""Lighthouse, a coordination service for fault-tolerant training. Its interfaces are the command and the REST API."""

__version__ = "0.2.0"
