"""Decisions with an operator: controls, sensors, sensitivities, and serving it to other tools."""
