"""The passes that build, check and rewrite a graph."""
