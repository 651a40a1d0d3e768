"""Carries out the actions that concern a step, for gradient averaging and for local steps."""
