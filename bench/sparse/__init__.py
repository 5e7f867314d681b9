"""Rows in which each query selects its own keys."""
