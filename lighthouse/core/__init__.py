"""The rules. Nothing here does I/O or reads a clock: each rule takes a job and the time."""
