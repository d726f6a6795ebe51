"""Execution of trials on Ray."""
