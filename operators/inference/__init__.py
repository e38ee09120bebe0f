"""Putting an operator to work."""
