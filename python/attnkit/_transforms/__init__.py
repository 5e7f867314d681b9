"""What PyTorch's and JAX's transforms share: a call apart from its arrays, mapped or sharded."""
