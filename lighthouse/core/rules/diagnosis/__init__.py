"""Verdicts on members that are alive, or were a moment ago, and hold the others up. docs/diagnosis.md explains them.

Each rests on something that the member's own client reports, so a client that does not report it is not judged by it.
"""
