"""Other libraries' solvers as models."""
