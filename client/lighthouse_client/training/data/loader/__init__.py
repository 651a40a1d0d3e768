"""`ElasticLoader`, which deals out whole batches of the script's own DataLoader."""
