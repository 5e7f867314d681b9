"""Rows of `attention_with_cache`."""
