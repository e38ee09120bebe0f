"""The files that dinokit writes: datasets, models and results."""
