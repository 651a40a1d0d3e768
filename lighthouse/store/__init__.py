"""Where jobs are kept: one small interface, with Redis and in-process implementations."""
