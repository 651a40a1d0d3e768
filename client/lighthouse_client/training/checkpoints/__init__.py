"""Saves on a disk or in a bucket: writing, finding, pruning, resuming and exporting them."""
