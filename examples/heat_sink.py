"""A 3D problem on a Gmsh mesh: an uncertain conductivity in a block with a cooling channel.

python examples/heat_sink.py sink.msh
dinokit generate examples/heat_sink.py:problem --set mesh=sink.msh --samples 100 --out runs/sink
"""

import sys

import gmsh
from dolfinx import fem
from ufl import Measure, dx, exp, grad, inner

from dinokit.pde import BiLaplacianPrior, Functionals, Problem, boundary_values, read_mesh


def problem(mesh: str, transfer: float = 5.0):
    """Heat enters at the top, and leaves through the channel's wall and the cold base."""
    block, _, facets, tags = read_mesh(mesh)
    ds = Measure("ds", block, subdomain_data=facets)
    top, channel = ds(tags["top"]), ds(tags["channel"])
    space = fem.functionspace(block, ("P", 1))

    def residual(u, m, v):
        return exp(m) * inner(grad(u), grad(v)) * dx + transfer * u * v * channel - v * top

    return Problem(
        residual,
        state_space=space,
        parameter_space=space,
        dirichlet=[boundary_values(space, 0.0, facets.find(tags["base"]))],
        prior=BiLaplacianPrior(space, variance=0.25, correlation_length=0.8),
        observation=Functionals(lambda u: [u * top, transfer * u * channel, u * dx]),
    )


def write_mesh(path, size=0.08):
    """Mesh a unit cube with a round channel along y."""
    gmsh.initialize()
    gmsh.option.setNumber("General.Terminal", 0)
    gmsh.option.setNumber("Mesh.MeshSizeMax", size)
    shapes = gmsh.model.occ
    box, hole = shapes.addBox(0, 0, 0, 1, 1, 1), shapes.addCylinder(0.5, 0, 0.5, 0, 1, 0, 0.2)
    ((_, solid),), _ = shapes.cut([(3, box)], [(3, hole)])
    shapes.synchronize()
    gmsh.model.addPhysicalGroup(3, [solid], name="block")
    boxes = {
        "base": (-1, -1, -0.1, 2, 2, 0.1),
        "top": (-1, -1, 0.9, 2, 2, 1.1),
        "channel": (0.2, -1, 0.2, 0.8, 2, 0.8),
    }
    for name, corners in boxes.items():
        surfaces = gmsh.model.getEntitiesInBoundingBox(*corners, dim=2)
        gmsh.model.addPhysicalGroup(2, [tag for _, tag in surfaces], name=name)
    gmsh.model.mesh.generate(3)
    gmsh.write(str(path))
    gmsh.finalize()


if __name__ == "__main__":
    write_mesh(sys.argv[1], *map(float, sys.argv[2:]))
