"""Gradient averaging and the outer loop. They return sums, and know nothing of membership."""
