"""PDE problems with their derivatives, and the generation of datasets on many ranks.

Names are imported when first used, so that a hIPPYlib or numpy model needs no FEniCSx.
"""

import importlib.util
import sys
from typing import TYPE_CHECKING

from dinokit.data.exports import lazy_names

if TYPE_CHECKING:
    from dinokit.pde.checks import check_model as check_model
    from dinokit.pde.generation import generate as generate
    from dinokit.pde.hippylib_model import HippylibModel as HippylibModel
    from dinokit.pde.loading import load_problem as load_problem
    from dinokit.pde.meshes import read_mesh as read_mesh
    from dinokit.pde.model import Linearization as Linearization
    from dinokit.pde.model import Model as Model
    from dinokit.pde.model import SolveError as SolveError
    from dinokit.pde.observations import FullState as FullState
    from dinokit.pde.observations import Functionals as Functionals
    from dinokit.pde.observations import Sensors as Sensors
    from dinokit.pde.priors import BiLaplacianPrior as BiLaplacianPrior
    from dinokit.pde.problem import Problem as Problem
    from dinokit.pde.sampling import GenerationSettings as GenerationSettings
    from dinokit.pde.solver_settings import SolverSettings as SolverSettings
    from dinokit.pde.spaces import boundary_values as boundary_values

_MODULE_OF = {
    "BiLaplacianPrior": "priors",
    "FullState": "observations",
    "Functionals": "observations",
    "GenerationSettings": "sampling",
    "HippylibModel": "hippylib_model",
    "Linearization": "model",
    "Model": "model",
    "Problem": "problem",
    "Sensors": "observations",
    "SolveError": "model",
    "SolverSettings": "solver_settings",
    "boundary_values": "spaces",
    "check_model": "checks",
    "generate": "generation",
    "load_problem": "loading",
    "read_mesh": "meshes",
}


__getattr__ = lazy_names(__name__, _MODULE_OF)


def __dir__() -> list[str]:
    """List only what can be loaded, since `help` fetches every name."""
    can_adapt = f"{__name__}.hippylib_model" in sys.modules or importlib.util.find_spec("dolfin")
    return sorted(name for name in _MODULE_OF if can_adapt or name != "HippylibModel")
