"""Multi-head latent attention: every head's keys and values are projections of one latent."""
