"""Trial records, their statistics and the sweep directory."""
