"""Saves on disk: writing, finding, pruning and reading them."""
