"""Curvature estimates, apart from their use."""
