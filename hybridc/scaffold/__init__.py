"""Generation of an initial spec and sweep for a dataset, for `hybridc init`."""
