"""Import of Neuromorphic Intermediate Representation (NIR) files."""
