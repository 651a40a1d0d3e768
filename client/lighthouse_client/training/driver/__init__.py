"""Carries out the protocol's actions, and owns the threads that they need."""
