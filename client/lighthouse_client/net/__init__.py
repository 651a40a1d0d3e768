"""Addresses, sockets, and what a forked child may keep of them. It needs only the standard library."""
