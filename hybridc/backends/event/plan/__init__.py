"""The schedule and memory layout of a backbone on the event engine."""
