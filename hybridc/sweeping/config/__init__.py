"""Sweep files: schema, search space, overrides and candidate specs."""
