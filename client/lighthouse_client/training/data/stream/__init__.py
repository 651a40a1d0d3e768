"""`ElasticStream`, which deals out shards of data that is too large for every member to read."""
