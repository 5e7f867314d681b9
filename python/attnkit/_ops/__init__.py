"""The public functions, each beside the declaration of its operation."""
