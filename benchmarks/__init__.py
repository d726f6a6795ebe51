"""Benchmarks of hybridc. docs/performance.md and docs/results.md list the commands and their results."""
