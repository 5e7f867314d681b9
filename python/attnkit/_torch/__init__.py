"""The adapters for PyTorch tensors: one for eager calls, and one for traced calls."""
