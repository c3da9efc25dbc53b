"""Measures lists and settings on held-out rows."""
