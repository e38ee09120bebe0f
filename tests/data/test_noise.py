import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dinokit.data import InputError, Noise
from dinokit.data.covariance import Scatter, fit_scatter


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.integers(2, 9), st.booleans(), st.integers(0, 4), st.integers(0, 99))
def test_noise_whitens_its_dense_covariance_in_any_units(size, correlated, rank, seed):
    rng = np.random.default_rng(seed)
    units, root = 10 ** rng.uniform(-12, 12, size), rng.standard_normal((size, 2 * size))
    covariance = np.outer(units, units) * (root @ root.T if correlated else np.eye(size))
    missing = np.append(False, rng.random(size - 1) < 0.3)
    noise = Noise(covariance if correlated else units, size, missing=missing)
    if rank:
        factor, rest = units[:, None] * rng.standard_normal((size, rank)), rng.random(size)
        noise = noise.plus(Scatter(units, factor, rest * units**2))
        covariance = covariance + factor @ factor.T + np.diag(rest * units**2)
    w = noise.whiten(np.eye(size))
    assert w @ covariance @ w.T == pytest.approx(np.eye(len(w)), abs=1e-9)
    assert noise.whiten_transposed(np.eye(len(w))).T * units == pytest.approx(w * units, abs=1e-9)
    expected = np.where(missing, np.nan, np.sqrt(covariance.diagonal()))
    assert noise.deviations / units == pytest.approx(expected / units, nan_ok=True)


@pytest.mark.parametrize("matrix", [[[1, 2], [2, 1]], [[1, 0.5], [0, 1]], [[1, np.nan], [0, 1]]])
def test_a_matrix_that_is_no_covariance_is_refused(matrix):
    with pytest.raises(InputError, match="symmetric and positive definite"):
        Noise(matrix, 2)


@pytest.mark.parametrize("count", [20, 60, 600])
def test_a_scatter_from_few_rows_fits_new_rows(count):
    rng = np.random.default_rng(0)
    root = np.linalg.qr(rng.standard_normal((50, 50))).Q / np.arange(1, 51)
    rows, new = np.split(3 + rng.standard_normal((count + 2000, 50)) @ root.T, [count])
    noise = Noise(1e-9, 50).plus(fit_scatter(rows))
    assert np.square(noise.whiten((new - noise.mean).T)).mean() == pytest.approx(1, abs=0.3)
    assert noise.deviations == pytest.approx(rows.std(axis=0, ddof=1))
