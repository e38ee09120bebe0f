"""Filling a dataset with samples, on any number of MPI ranks."""
