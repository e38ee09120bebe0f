"""Cold water enters a hot reservoir: pressure and temperature in time, in SI units.

python examples/geothermal.py field.msh
dinokit check examples/geothermal.py:problem --set mesh=field.msh --set sensors=wells.csv
"""

import sys

import gmsh
import numpy as np
from basix.ufl import element, mixed_element
from dolfinx import fem
from ufl import dot, dx, exp, grad, split

from dinokit.data import LogNormalPrior
from dinokit.pde import (
    BiLaplacianPrior,
    Control,
    Field,
    Sensors,
    TransientProblem,
    boundary_values,
    read_mesh,
)

YEAR, HOT, COLD = 3.15e7, 350.0, 300.0  # s, K, K


def problem(mesh: str, sensors: str):
    field, _, facets, tags = read_mesh(mesh)
    V = fem.functionspace(field, mixed_element([element("P", "triangle", 1)] * 2))
    W = fem.functionspace(field, ("P", 1))
    logarithm = BiLaplacianPrior(W, mean=np.log(1e-13), variance=0.25, correlation_length=300)

    def residual(u, u_t, m, v, t):
        (p, T), (p_t, T_t), (r, s) = split(u), split(u_t), split(v)
        flux = -m.permeability / (1e-3 * exp((COLD - T) / 60)) * grad(p)
        water = 1e-9 * p_t * r - dot(flux, grad(r))
        heat = (2.5e6 * T_t + 4.2e6 * dot(flux, grad(T))) * s + 60 * dot(grad(T), grad(s))
        return (water + heat) * dx(degree=3)

    well, edge = facets.find(tags["well"]), facets.find(tags["edge"])
    return TransientProblem(
        residual,
        state_space=V,
        state_names=["pressure", "temperature"],
        parameters={
            "permeability": Field(W, LogNormalPrior(logarithm)),  # m^2
            "injection": Control(1, bounds=(5e5, 3e6)),  # Pa
        },
        dirichlet=[
            boundary_values(V.sub(0), "injection", well),
            boundary_values(V.sub(0), 0.0, edge),
            boundary_values(V.sub(1), COLD, well),
        ],
        initial={"temperature": HOT},
        end=3 * YEAR,
        step=YEAR / 4,
        scheme="bdf2",
        observation=Sensors(sensors),
        observe_at=YEAR * np.arange(1, 4),
    )


def write_mesh(path, size=25.0):
    """Mesh a disc with a radius of 250 m around a cooled zone with a radius of 20 m."""
    gmsh.initialize()
    gmsh.option.setNumber("General.Terminal", 0)
    gmsh.option.setNumber("Mesh.MeshSizeMax", size)
    shapes = gmsh.model.occ
    edge, well = (shapes.addCircle(0, 0, 0, radius) for radius in (250, 20))
    rock = shapes.addPlaneSurface([shapes.addCurveLoop([circle]) for circle in (edge, well)])
    shapes.synchronize()
    for dimension, shape, name in [(2, rock, "rock"), (1, edge, "edge"), (1, well, "well")]:
        gmsh.model.addPhysicalGroup(dimension, [shape], name=name)
    gmsh.model.mesh.generate(2)
    gmsh.write(str(path))
    gmsh.finalize()


if __name__ == "__main__":
    write_mesh(sys.argv[1], *map(float, sys.argv[2:]))
