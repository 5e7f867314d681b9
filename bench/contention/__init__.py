"""Kernels beside another one that holds some of the SMs."""
