"""`lighthouse-run`: starts replicas on this machine, and restarts those that fail or hang. It needs no torch."""
