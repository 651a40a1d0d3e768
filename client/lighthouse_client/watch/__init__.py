"""Watches one trainer process for hangs and freezes, with the standard library alone. See docs/diagnosis.md."""
