"""The values that a script keeps: their kinds, how a change shows, and what stands in for a missing one."""
