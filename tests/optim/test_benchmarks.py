"""The optimizers' benchmarks run, and compare like with like. Nothing here is timed."""

from dinokit.experiments.benchmarks import curvature, newton, update


def test_update_benchmark_sets_each_optimizer_beside_fused_adamw():
    rows = update.run(quick=True)
    for model in ("tiny", "1000 small tensors"):
        found = {row["optimizer"]: row for row in rows if row["model"] == model}
        assert found["fused AdamW"]["times fused AdamW"] == 1
        for name in ("NGN-MDv1", "DAN, no probe"):
            ratio = found[name]["later step (ms)"] / found["fused AdamW"]["later step (ms)"]
            assert abs(found[name]["times fused AdamW"] / ratio - 1) < 1e-9


def test_curvature_benchmark_probes_once_in_ten_steps(probes):
    rows = [row for row in curvature.run(quick=True) if row["optimizer"] == "DAN"]
    assert [row["model"] for row in rows] == ["MLP", "ResNet8"]
    models, optimizers, periods = 2, 2, 2
    assert len(probes) == models * optimizers * periods


def test_newton_benchmark_brings_both_sides_to_the_same_gradient():
    rows = {row["solver"]: row for row in newton.run(quick=True)}
    assert rows["dinokit minimize"]["gradient norm"] <= 1e-8
    assert rows["scikit-learn newton-cholesky"]["gradient norm"] <= 1e-8
