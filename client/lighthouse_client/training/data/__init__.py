"""Dealing out the data so that each sample is trained on once."""
