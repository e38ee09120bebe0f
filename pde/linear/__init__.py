"""Sparse linear solvers for many matrices with one pattern."""
