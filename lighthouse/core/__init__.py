"""The service's logic. Nothing here does I/O or reads a clock: each function takes a job and the time.

`views` may import `rules`, and `rules` may import `model`.
"""
