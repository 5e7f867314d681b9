"""attnkit's benchmark. Run `python -m bench --help` from the repository root."""
