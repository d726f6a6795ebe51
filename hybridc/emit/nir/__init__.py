"""Export of a backbone as a NIR graph."""
