"""Static analyses of a graph: paths, operation counts and memory."""
