"""Detection datasets and parsers for their label files."""
