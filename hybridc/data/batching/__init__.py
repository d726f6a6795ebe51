"""Binning of events into time steps and batches."""
