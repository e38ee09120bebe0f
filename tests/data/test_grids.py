"""Arrays on grids become parts with coordinates, whatever their layout and format."""

import h5py
import numpy as np
import pytest
import scipy

from dinokit.data import InputError, import_dataset
from dinokit.data.readers.parameters import open_parameter_rows
from dinokit.operators import train
from dinokit.operators.networks.choice import NETWORKS

RNG = np.random.default_rng(0)
X, Y, T = np.linspace(2, 3, 10), np.linspace(-1, 1, 12), np.linspace(0, 0.6, 4)


def layout(space):
    """The grid and the number of times of each part."""
    return [(tuple(map(len, part.axes or ())), part.frames) for part in space]


def write_matlab_7_3(path, arrays):
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array.T, chunks=name == "sol" or None)
            file[name].attrs["MATLAB_class"] = np.bytes_("double")


@pytest.mark.parametrize(
    ("m", "q", "others", "expected"),
    [
        ((10, 12), (1, 10, 12), {}, [((10, 12), 1)]),
        ((10, 12), (3, 10, 12), {}, [((10, 12), 1)] * 3),
        ((2, 10, 12), (10, 12, 2), {}, [((10, 12), 1)] * 2),
        ((10, 12), (10, 12, 20), {}, [((10, 12), 20)]),
        ((10, 12), (10, 12, 4), {"t": T[None]}, [((10, 12), 4)]),
        ((10, 12, 2), (3, 10, 12, 2), {"x": X, "y": Y, "t-coordinate": T}, [((10, 12), 3)] * 2),
        ((12, 10), (12, 10), {"x": X, "y": Y}, [((10, 12), 1)]),
        ((10,), (10,), {"x": X}, [((10,), 1)]),
        ((10,), (20, 10), {}, [((10,), 20)]),
        ((3,), (5, 5, 5), {}, [((5, 5, 5), 1)]),
        ((4, 5, 6), (4, 5, 6), {}, [((4, 5, 6), 1)]),
        ((4, 6, 6), (4, 6, 6), {}, [((6, 6), 1)] * 4),
        ((2, 10), (1, 10), {}, [((10,), 1)]),
        ((3,), (1, 10), {}, [((10,), 1)]),
        ((3,), (2, 5, 5, 5), {}, [((5, 5, 5), 1)] * 2),
        ((3,), (10, 2), {"output_coordinates": np.c_[X, X]}, [((), 1)] * 2),
    ],
)
def test_the_axes_are_found(tmp_path, m, q, others, expected):
    arrays = {"parameters": RNG.random((7, *m)), "outputs": RNG.random((7, *q))}
    data = import_dataset(arrays | others, tmp_path)
    assert layout(data.description.outputs) == expected
    assert np.array_equal(data.outputs[:], arrays["outputs"].reshape(7, -1))


@pytest.mark.parametrize("axes", ["nctxy", "ntxyc", "yxtcn"])
def test_each_value_keeps_its_place(tmp_path, axes):
    n, c, t, x, y = np.meshgrid([1, 2, 3], [1, 1e6], T, X, Y**3 + Y, indexing="ij")
    u = np.einsum(f"nctxy->{axes}", n * c * (t + x - 2 * y))
    arrays = {"m": [1, 2, 3], "u": u, "t": T, "x": X, "y": Y**3 + Y}
    data = import_dataset(arrays, tmp_path, parameters="m", outputs="u", output_axes=axes)
    space = data.description.outputs
    found = space["u_1"].interpolate(space.split(data.outputs[2])["u_1"], [(2.5, 0.3)])
    assert found == pytest.approx(3e6 * (T + 2.5 - 0.6))


def test_predictions_take_the_layout_that_was_imported(tmp_path):
    np.savez(path := tmp_path / "a.npz", a=(a := RNG.random((3, 10, 12, 4))), t=T)
    space = import_dataset(
        path, tmp_path / "out", parameters="a", outputs="a"
    ).description.parameters
    for name in (None, "a"):
        with open_parameter_rows(path, space, array=name) as rows:
            assert np.array_equal(rows[:], a.reshape(3, -1))


def test_a_column_for_each_sample(tmp_path):
    arrays = {
        "parameters": (m := RNG.random((10, 7))),
        "outputs": m[:3],
        "parameter_coordinates": X,
    }
    data = import_dataset(arrays, tmp_path, parameter_axes="-n", output_axes="-n")
    assert np.array_equal(data.outputs[:], m[:3].T)
    assert np.array_equal(data.description.parameter_coordinates, X[:, None])


def test_pieces_of_samples_in_numbered_groups(tmp_path):
    u = RNG.random((11, 4, 10, 12, 2))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for n, sample in enumerate(u):
            for name, array in {"data": sample, "grid/x": X, "grid/y": Y, "grid/t": T}.items():
                file[f"{n}/{name}"] = array
    pieces = {"parameters": "data[:, 0, ..., 0], data[:, 0, ..., 1]", "outputs": "data[:, 1:, ::3]"}
    data = import_dataset(tmp_path / "a.h5", tmp_path / "out", **pieces)
    assert np.array_equal(data.outputs[:], u[:, 1:, ::3].reshape(11, -1))
    assert layout(data.description.parameters) == [((10, 12), 1)] * 2
    part = data.description.outputs["data_1"]
    assert (part.times.tolist(), part.axes[0].tolist()) == (T[1:].tolist(), X[::3].tolist())


@pytest.mark.parametrize("save", [scipy.io.savemat, write_matlab_7_3])
def test_matlab_files_read_as_matlab_shows_them(tmp_path, save):
    a, jacobians = RNG.random((7, 3, 4)), RNG.random((7, 3, 4, 3, 4))
    save(path := tmp_path / "a.mat", {"coeff": a, "sol": a.cumsum(1), "jacobians": jacobians})
    data = import_dataset(path, tmp_path / "out", parameters="coeff", outputs="sol")
    assert np.array_equal(data.outputs[:], a.cumsum(1).reshape(7, -1))
    assert data.jacobians[:] == pytest.approx(jacobians.reshape(7, 12, 12))
    with open_parameter_rows(path, data.description.parameters, array="coeff") as rows:
        assert np.array_equal(rows[:], a.reshape(7, -1))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "not clear what the axes .* --set parameter_axes="),
        ({"parameter_axes": "nxx"}, "do not fit"),
        ({"parameters": "parameters[:, 11]"}, "no piece of"),
        ({"parameters": "parameters[:, 5:5]"}, "must not be empty"),
    ],
)
def test_unclear_grids_are_refused(tmp_path, settings, message):
    arrays = dict.fromkeys(("parameters", "outputs"), np.ones((2, 10, 24, 24)))
    with pytest.raises(InputError, match=message):
        import_dataset(arrays, tmp_path, **settings)


def test_a_pickle_is_never_opened(tmp_path):
    (path := tmp_path / "darcy.pt").write_bytes(b"PK")
    with pytest.raises(InputError, match=r"savez.*torch\.load"):
        import_dataset(path, tmp_path / "out")


def test_every_architecture_trains_on_channels_and_times(tmp_path):
    a = RNG.random((12, 10, 12, 2))
    u = a[:, None] * T[:, None, None, None] * [1, 1e9]
    data = import_dataset({"parameters": a, "outputs": u, "x": X, "y": Y, "t": T}, tmp_path)
    for architecture in NETWORKS:
        operator = train(data, architecture=architecture, epochs=1, width=4).operator
        assert operator.description.outputs["outputs_1"].scale == pytest.approx(1e9, rel=0.2)
