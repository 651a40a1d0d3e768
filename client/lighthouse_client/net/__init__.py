"""Addresses, sockets, who may connect, and what a forked child may keep. It needs only the standard library."""
