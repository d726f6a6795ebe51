"""Published and simulated datasets."""
