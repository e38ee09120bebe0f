import numpy as np
import pytest
from scipy import sparse, stats

from dinokit.data import (
    BoundedPrior,
    DensePrior,
    Description,
    ExpansionPrior,
    IndependentPrior,
    InputError,
    JointPrior,
    LevelSetPrior,
    LogNormalPrior,
    SparsePrior,
    UniformPrior,
)
from dinokit.data.store.records import as_stored

CHAIN = sparse.diags_array([-1.0, 3.0, -1.0], offsets=[-1, 0, 1], shape=(4, 4), format="csr")
BASE = DensePrior.from_covariance([0.1, 0, -0.2, 0.3], 0.2 * np.eye(4) + 0.1)
PRIORS = {
    "independent": IndependentPrior([1, 2, 3, 4], [1e-9, 1, 1e9, 2]),
    "dense": BASE,
    "expansion": ExpansionPrior([[1, 1, 1, 1], [1, 0, -1, 2]], [1, 0.5], mean=3),
    "sparse": SparsePrior(np.ones(4), CHAIN, CHAIN @ CHAIN.T),
    "uniform": UniformPrior([0, -1, 5, 1e9], [1, 1, 6, 2e9]),
    "log-normal": LogNormalPrior(BASE),
    "bounded": BoundedPrior(BASE, 2, 5),
    "level set": LevelSetPrior(BASE, [1, 10, 4], [-0.3, 0.3]),
    "sharp level set": LevelSetPrior(BASE, [1, 10], width=0),
    "joint": JointPrior([LogNormalPrior(BASE), UniformPrior(0, 1)], [[0, 2, 3, 5], [1, 4]]),
}


@pytest.fixture(params=PRIORS)
def prior(request):
    return PRIORS[request.param]


def test_moments_and_bounds_are_those_of_the_draws(prior):
    draws = prior.from_white(np.random.default_rng(0).standard_normal((40_000, prior.size)))
    assert np.abs((draws.mean(axis=0) - prior.mean) / draws.std(axis=0)).max() < 0.02
    assert draws.var(axis=0) == pytest.approx(prior.variance(), rel=0.05, abs=0)
    lower, upper = prior.bounds()
    assert ((lower <= draws) & (draws <= upper)).all()


def test_a_stored_prior_is_the_same_map(prior):
    stored = as_stored(Description(prior=prior)).prior
    assert stored is not prior
    assert np.array_equal(*(p.sample(np.random.default_rng(1)) for p in (prior, stored)))


def test_slopes_and_transposes(prior):
    latent, step = prior.latent, 1e-6 * prior.latent.deviations
    g = latent.mean + 0.37 * latent.deviations
    change = (prior.transform(g + step) - prior.transform(g - step)) / ((g + step) - (g - step))
    assert prior.slope(g) == pytest.approx(change, rel=1e-4, abs=1e-6)
    root, identity = latent.apply_root(np.eye(latent.size)).T, np.eye(prior.dimension)
    assert latent.apply_root_transposed(identity) == pytest.approx(root)
    assert latent.apply_covariance(identity) == pytest.approx(root @ root.T)
    left, right = latent.gram_factors(identity)
    assert left @ right.T == pytest.approx(root @ root.T)


def test_a_uniform_prior_is_uniform():
    draws = UniformPrior(2, 5, size=5000).sample(np.random.default_rng(0))
    assert stats.kstest(draws, stats.uniform(2, 3).cdf).pvalue > 0.01


def test_a_covariance_may_mix_units():
    unit = np.array([1e12, 1.0, 1e-12])
    covariance = (np.eye(3) + 0.5) * np.outer(unit, unit)
    root = DensePrior.from_covariance(0, covariance).root
    assert root @ root.T == pytest.approx(covariance, rel=1e-9, abs=0)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: IndependentPrior(0, -1), "cannot be negative"),
        (lambda: IndependentPrior([0, 1], [1, 2, 3]), "Give one number, or 3"),
        (lambda: UniformPrior(1, 1), "must be below"),
        (lambda: UniformPrior(0, np.inf), "NaN or infinity"),
        (lambda: DensePrior.from_covariance(0, [[1, 2], [2, 1]]), "no negative eigenvalue"),
        (lambda: LogNormalPrior(UniformPrior(0, 1)), "transforms a Gaussian"),
        (lambda: LevelSetPrior(BASE, [1, 2, 3]), "one fewer"),
        (lambda: BASE.broadcast(5), "4 entries, where 5"),
    ],
)
def test_a_bad_prior_is_refused(build, cause):
    with pytest.raises(InputError, match=cause):
        build()
