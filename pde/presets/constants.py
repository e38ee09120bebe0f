"""The numbers that define the reaction-diffusion presets, for FEniCSx and for its peers alike."""

import numpy as np

QUADRATURE_DEGREE = 6  # Degree 4 moves the Jacobians by 3e-5.
WELLS_ANISOTROPY = ((1.25, 0.75), (0.75, 1.25))


def grid_sensors() -> np.ndarray:
    """Return 10 x 5 points in the lower half of the unit square, y running fastest."""
    axes = np.meshgrid(np.linspace(0.1, 0.9, 10), np.linspace(0.1, 0.5, 5), indexing="ij")
    return np.stack(axes, axis=-1).reshape(-1, 2)


def line_sensors() -> np.ndarray:
    """Return 50 points from (0.1, 0.1) to (0.9, 0.5)."""
    return np.linspace((0.1, 0.1), (0.9, 0.5), 50)


def well_source(x: np.ndarray) -> np.ndarray:
    """Return a 5 x 5 chequerboard of Gaussian sources and sinks at points (dimension, n)."""
    centres, signs = np.linspace(0.25, 0.75, 5), (-1.0) ** np.arange(5)
    along_x, along_y = (signs @ np.exp(-((axis - centres[:, None]) ** 2) / 0.01) for axis in x[:2])
    return -0.25 / (0.02 * np.pi) * along_x * along_y


def square_sensors(count: int = 5, margin: float = 0.1) -> np.ndarray:
    """Return `count` x `count` points in the unit square, y running fastest."""
    places = np.linspace(margin, 1 - margin, count)
    return np.array([(x, y) for x in places for y in places])


def tumor_seed(x: np.ndarray) -> np.ndarray:
    """Return the tumor's density at the start, at points (dimension, n)."""
    return np.exp(-100 * ((x[0] - 0.5) ** 2 + (x[1] - 0.75) ** 2))


def vortex(x: np.ndarray) -> np.ndarray:
    """Return a flow that circles in the unit square and does not cross its sides."""
    sin, cos = np.sin(np.pi * x), np.cos(np.pi * x)
    return np.stack([sin[0] * cos[1], -cos[0] * sin[1]])
