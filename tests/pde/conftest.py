import numpy as np
import pytest

from dinokit.pde import load_problem


@pytest.fixture(scope="session")
def small_wells():
    return load_problem("wells", cells=8)


@pytest.fixture
def check_derivatives():
    """Assert a Taylor order of 2, and that jvp, vjp and the Jacobian are one matrix."""

    def check(problem, tolerance=1e-9):
        rng = np.random.default_rng(0)
        m = problem.prior.sample(rng)
        at_m, dm = problem.linearize(m), problem.prior.sample(rng) - problem.prior.mean
        remainders = [
            np.linalg.norm(problem.linearize(m + h * dm).value - at_m.value - h * at_m.jvp(dm))
            for h in 2e-2 / 2.0 ** np.arange(3)
        ]
        assert -np.diff(np.log2(remainders)) == pytest.approx(2.0, abs=0.05)
        jacobian = at_m.jacobian()
        right, left = rng.standard_normal((len(m), 3)), rng.standard_normal((len(jacobian), 3))
        close = {"abs": tolerance * np.linalg.norm(jacobian)}
        assert at_m.jvp(right) == pytest.approx(jacobian @ right, **close)
        assert at_m.vjp(left) == pytest.approx(jacobian.T @ left, **close)
        assert at_m.vjp(left[:, 0]) == pytest.approx(jacobian.T @ left[:, 0], **close)

    return check
