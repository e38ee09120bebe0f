"""`generate` in one process."""

import errno
import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from dinokit.data import DatasetError, DinokitError, IndependentPrior, InputError, open_dataset
from dinokit.pde import GenerationSettings, generate, load_problem
from reference import relative
from toy import Toy
from troubled import Troubled


def same_arrays(first, second):
    names = "indices", "parameters", "outputs", "jacobians"
    return all(np.array_equal(getattr(first, n)[:], getattr(second, n)[:]) for n in names)


def test_stored_samples_solve_again_to_the_same_values(tmp_path, small_wells):
    data = generate(small_wells, tmp_path, samples=3, seed=5)
    names = {"cells", "gamma", "delta", "mean"}
    again = load_problem("wells", **{k: v for k, v in data.header.settings.items() if k in names})
    at_m = again.linearize(data.parameters[2])
    assert np.array_equal(at_m.value, data.outputs[2])
    assert np.array_equal(at_m.jacobian().astype(np.float32), data.jacobians[2])
    assert (data.parameters.dtype, data.outputs.dtype) == (np.float64, np.float64)


def test_a_sample_depends_on_the_seed_and_its_index_alone(tmp_path, small_wells):
    whole = generate(small_wells, tmp_path / "whole", samples=8)
    generate(small_wells, tmp_path / "parts", start=5, samples=3)
    generate(small_wells, tmp_path / "parts", samples=2)
    assert same_arrays(generate(small_wells, tmp_path / "parts", samples=8), whole)
    other = generate(small_wells, tmp_path / "other", samples=8, seed=1)
    firsts = np.concatenate([whole.parameters[:, 0], other.parameters[:, 0]])
    assert len(set(firsts)) == 16


def test_another_setup_in_the_same_folder_is_refused(tmp_path, small_wells):
    generate(small_wells, tmp_path, samples=2)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(DatasetError, match=r"gamma is 0\.1 there and 0\.2 here"):
        generate(load_problem("wells", cells=8, gamma=0.2), tmp_path, samples=4)
    with pytest.raises(DatasetError, match="seed is 0 there and 1 here"):
        generate(small_wells, tmp_path, samples=4, seed=1)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_an_edited_model_is_noticed(tmp_path):
    generate(Toy(), tmp_path, samples=2)
    with pytest.raises(DatasetError, match="other outputs"):
        generate(Toy(bend=0.6), tmp_path, samples=4)


def test_failures_are_listed_by_index_and_never_redrawn(tmp_path, monkeypatch):
    clean = generate(Troubled(), tmp_path / "clean", samples=100)
    limit = np.sort(clean.parameters[:, 0])[-6]
    monkeypatch.setenv("TOY_FAILS_ABOVE", repr(float(limit)))
    data = generate(Troubled(), tmp_path / "some", samples=100)
    failed = clean.parameters[:, 0] > limit
    assert list(data.failures) == np.flatnonzero(failed).tolist()
    assert same_arrays(data, clean.subset(~failed))


def test_too_many_failures_stop_the_run_and_a_better_solver_mends_it(tmp_path):
    with pytest.raises(DinokitError, match=r"10 of 10 samples failed.*max_steps"):
        generate(load_problem("wells", cells=8, max_steps=1), tmp_path, samples=30)
    assert (len(open_dataset(tmp_path)), len(open_dataset(tmp_path).failures)) == (0, 10)
    data = generate(load_problem("wells", cells=8), tmp_path, samples=30)
    assert (len(data), data.failures) == (30, {})


def test_a_bug_in_the_model_is_not_taken_for_a_failed_sample(tmp_path, monkeypatch):
    monkeypatch.setenv("TOY_RAISING_RANK", "0")
    with pytest.raises(ZeroDivisionError):
        generate(Troubled(), tmp_path, samples=3)


def test_a_full_disk_loses_no_finished_shard(tmp_path, monkeypatch):
    def no_space(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    first = generate(Toy(), tmp_path / "data", samples=5)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", no_space)
        with pytest.raises(DinokitError, match="No space left"):
            generate(Toy(), tmp_path / "data", samples=9)
    assert same_arrays(open_dataset(tmp_path / "data"), first)
    assert len(list((tmp_path / "data").iterdir())) == 2
    finished = generate(Toy(), tmp_path / "data", samples=9)
    assert same_arrays(finished, generate(Toy(), tmp_path / "unbroken", samples=9))


def test_memory_stays_flat_over_3000_samples(tmp_path):
    sizes = {}

    def note(stage, done, total):
        sizes[done] = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf(
            "SC_PAGESIZE"
        )

    problem = load_problem("line", cells=2, sensors=[[0.5, 0.5]], petsc="-pc_type lu")
    assert len(generate(problem, tmp_path, samples=3000, progress=note)) == 3000
    early = max(size for done, size in sizes.items() if done <= 1000)
    assert max(sizes.values()) - early < 8e6


@pytest.mark.parametrize("basis", ["active", "kle"])
@pytest.mark.parametrize("rank", [10, 60])  # Fewer and more than the sensors.
def test_jacobians_in_an_input_basis(tmp_path, small_wells, basis, rank):
    options = {"jacobians": "basis", "input_basis": basis, "input_rank": rank, "pilot_samples": 8}
    data = generate(small_wells, tmp_path, samples=6, settings=GenerationSettings(**options))
    assert data.stored_jacobians.shape == (6, 50, rank)
    assert not list(tmp_path.glob(".pilot*"))
    stored, ratios = data.header.input_basis, []
    for row in range(6):
        whole = small_wells.linearize(data.parameters[row]).jacobian()
        assert relative(data.jacobians[row], whole @ stored.decoder @ stored.encoder.T) < 1e-5
        ratios.append(
            data.jacobian_norms[row] ** 2 / np.vdot(*data.description.prior.gram_factors(whole))
        )
    assert np.mean(ratios) == pytest.approx(1, abs=0.05)


def test_the_full_state_is_reduced_by_a_mass_weighted_pod(tmp_path):
    problem = load_problem("line", cells=6, observe="state")
    settings = GenerationSettings(output_rank=12, pilot_samples=30)
    data = generate(problem, tmp_path, samples=2, settings=settings)
    basis = data.header.output_basis
    assert basis.decoder.T @ data.description.output_mass @ basis.decoder == pytest.approx(
        np.eye(12)
    )
    at_m = problem.linearize(data.parameters[1])
    assert np.array_equal(data.outputs[1], at_m.state)
    assert relative(data.jacobians[1], basis.decoder @ basis.encoder.T @ at_m.jacobian()) < 1e-6


@pytest.mark.parametrize("options", [{}, {"jacobians": "basis", "input_basis": "kle"}])
@pytest.mark.parametrize("rank", [2, 10])  # Fewer and more than the parameter's entries.
def test_the_norms_count_what_the_output_basis_loses(tmp_path, monkeypatch, options, rank):
    monkeypatch.setattr("dinokit.pde.generation.sampling._NORM_PROBES", 2000)
    problem = load_problem("line", cells=2, observe="state")
    data = generate(problem, tmp_path, samples=3, output_rank=rank, pilot_samples=12, **options)
    prior, mass = data.description.prior, data.description.output_mass

    def square(jacobian):
        left, right = prior.gram_factors(jacobian)
        return np.vdot(left, mass @ right)

    whole = sum(square(problem.linearize(m).jacobian()) for m in data.parameters[:])
    kept = sum(map(square, data.jacobians[:]))
    assert np.square(data.jacobian_norms[:]).sum() - kept == pytest.approx(whole - kept, rel=0.1)


def test_no_jacobians(tmp_path):
    data = generate(Toy(), tmp_path, samples=2, settings=GenerationSettings(jacobians="none"))
    with pytest.raises(DatasetError, match="no Jacobians"):
        data.jacobians[0]


def test_supplied_parameters_in_any_node_order(tmp_path):
    rng, model = np.random.default_rng(0), Toy()
    fields, order = rng.standard_normal((4, 49)), rng.permutation(49)
    file = tmp_path / "fields.npz"
    np.savez(file, parameters=fields[:, order], parameter_coordinates=model.nodes[order])
    settings = GenerationSettings(parameters=str(file))
    data = generate(model, tmp_path / "data", samples=3, settings=settings)
    assert np.array_equal(data.parameters[:], fields[:3])
    with pytest.raises(InputError, match="has 4 samples"):
        generate(model, tmp_path / "data", samples=5, settings=settings)
    np.savez(file, parameters=fields + 1)
    with pytest.raises(DatasetError, match="parameter file has changed"):
        generate(model, tmp_path / "data", samples=4, settings=settings)


@pytest.mark.parametrize("edit", [{"unit": 2e-12}, {"cap": 1.5}])
def test_a_model_without_a_fingerprint_cannot_hide_an_edit(tmp_path, edit):
    def build(unit=1e-12, cap=np.inf):
        def linearize(m):
            return SimpleNamespace(value=np.array([1e6 * min(m[0], cap), unit * m[0]]))

        return SimpleNamespace(prior=IndependentPrior(), linearize=linearize)

    data = generate(build(), tmp_path, samples=40, jacobians="none")
    assert data.parameters[0] < 1.5 < data.parameters[:].max()
    with pytest.raises(DatasetError, match="other outputs"):
        generate(build(**edit), tmp_path, samples=41, jacobians="none")
