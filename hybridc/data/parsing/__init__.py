"""Parsing of columns, timestamps, time units and label tables."""
