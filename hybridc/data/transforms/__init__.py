"""Spatial transforms and noise removal for event arrays."""
