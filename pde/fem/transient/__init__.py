"""Time-dependent problems: stepping, and the exact derivatives of the steps."""
