"""Markov chain Monte Carlo: samplers, chains and their diagnostics."""
