"""Tracing of PyTorch modules into a graph of one time step."""
