"""Serving the app with uvicorn: sockets, TLS and connections."""
