"""Joins the rules to the store: batching, waiting callers, deadlines and event streams."""
