"""YAML parsing with line numbers, overrides, and validation against pydantic models."""
