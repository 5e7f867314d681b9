"""Rows of multi-head latent attention."""
