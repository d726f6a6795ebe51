"""Code generators for the event engine's kernels."""
