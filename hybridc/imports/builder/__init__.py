"""Conversion of a graph of single operations, as other libraries represent a network, to a spec and a model."""
