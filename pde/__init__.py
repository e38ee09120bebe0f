"""PDE problems with their derivatives, and the generation of datasets on many ranks.

Names are imported when first used, so that a hIPPYlib or numpy model needs no FEniCSx.
"""

import importlib.util
import sys
from typing import TYPE_CHECKING

from dinokit.data.support.exports import lazy_names

if TYPE_CHECKING:
    from dinokit.data.model import Linearization as Linearization
    from dinokit.data.model import Model as Model
    from dinokit.data.model import SolveError as SolveError
    from dinokit.pde.adapters.hippylib_model import HippylibModel as HippylibModel
    from dinokit.pde.adapters.umbridge_model import UMBridgeModel as UMBridgeModel
    from dinokit.pde.checks import check_model as check_model
    from dinokit.pde.fem.amplitudes import Amplitudes as Amplitudes
    from dinokit.pde.fem.boundary import boundary_values as boundary_values
    from dinokit.pde.fem.boundary import pinned_value as pinned_value
    from dinokit.pde.fem.constraints import periodic as periodic
    from dinokit.pde.fem.constraints import zero_mean as zero_mean
    from dinokit.pde.fem.experiments import Experiments as Experiments
    from dinokit.pde.fem.integral_outputs import integral as integral
    from dinokit.pde.fem.meshes import read_mesh as read_mesh
    from dinokit.pde.fem.observations import FullState as FullState
    from dinokit.pde.fem.observations import Functionals as Functionals
    from dinokit.pde.fem.observations import Sensors as Sensors
    from dinokit.pde.fem.parameter_parts import Control as Control
    from dinokit.pde.fem.parameter_parts import Field as Field
    from dinokit.pde.fem.parameter_parts import Numbers as Numbers
    from dinokit.pde.fem.parameter_parts import Zones as Zones
    from dinokit.pde.fem.priors import BiLaplacianPrior as BiLaplacianPrior
    from dinokit.pde.fem.problem import Problem as Problem
    from dinokit.pde.fem.solver_settings import SolverSettings as SolverSettings
    from dinokit.pde.fem.transient.problem import TransientProblem as TransientProblem
    from dinokit.pde.generation.run import generate as generate
    from dinokit.pde.generation.sampling import GenerationSettings as GenerationSettings
    from dinokit.pde.loading import load_problem as load_problem

_MODULE_OF = {
    "Amplitudes": ".fem.amplitudes",
    "BiLaplacianPrior": ".fem.priors",
    "Control": ".fem.parameter_parts",
    "Experiments": ".fem.experiments",
    "Field": ".fem.parameter_parts",
    "FullState": ".fem.observations",
    "Functionals": ".fem.observations",
    "GenerationSettings": ".generation.sampling",
    "HippylibModel": ".adapters.hippylib_model",
    "Linearization": "dinokit.data.model",
    "Model": "dinokit.data.model",
    "Numbers": ".fem.parameter_parts",
    "Problem": ".fem.problem",
    "Sensors": ".fem.observations",
    "SolveError": "dinokit.data.model",
    "SolverSettings": ".fem.solver_settings",
    "TransientProblem": ".fem.transient.problem",
    "UMBridgeModel": ".adapters.umbridge_model",
    "Zones": ".fem.parameter_parts",
    "boundary_values": ".fem.boundary",
    "check_model": ".checks",
    "generate": ".generation.run",
    "integral": ".fem.integral_outputs",
    "load_problem": ".loading",
    "periodic": ".fem.constraints",
    "pinned_value": ".fem.boundary",
    "read_mesh": ".fem.meshes",
    "zero_mean": ".fem.constraints",
}


__getattr__ = lazy_names(__name__, _MODULE_OF)


def __dir__() -> list[str]:
    """List only what can be loaded, since `help` fetches every name."""
    can_adapt = f"{__name__}.adapters.hippylib_model" in sys.modules or importlib.util.find_spec(
        "dolfin"
    )
    return sorted(name for name in _MODULE_OF if can_adapt or name != "HippylibModel")
