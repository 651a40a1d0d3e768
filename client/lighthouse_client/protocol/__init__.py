"""The trainer's rules. Nothing here uses torch, I/O, a thread or a clock."""
