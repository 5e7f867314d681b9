"""Rows of linear attention."""
