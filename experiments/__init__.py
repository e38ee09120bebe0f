"""Speed benchmarks and experiments."""
