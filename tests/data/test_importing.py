import zipfile

import h5py
import numpy as np
import pytest

from dinokit.data import ImportSettings, InputError, import_dataset
from launch import ROOT

HIPPYFLOW = ROOT / "tests" / "reference" / "hippyflow_full"
RNG = np.random.default_rng(0)
M, Q = RNG.standard_normal((5, 9)), RNG.standard_normal((5, 4))
J = RNG.standard_normal((5, 4, 9))
PLAIN = {"parameters": M, "outputs": Q, "jacobians": J}


class Trap:
    def __reduce__(self):
        return pytest.fail, ("A user's file was unpickled.",)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "hippyflow").mkdir()
    np.savez(tmp_path / "hippyflow" / "mq_data.npz", m_data=M, q_data=Q)
    return tmp_path / "hippyflow"


def assert_holds(data, jacobians):
    assert np.array_equal(data.parameters[:], M)
    assert np.array_equal(data.outputs[:], Q)
    assert data.jacobians[:] == pytest.approx(jacobians, abs=1e-5)


def test_a_folder_that_hippyflow_wrote(tmp_path):
    data = import_dataset(HIPPYFLOW, tmp_path)
    values, derivatives = (np.load(HIPPYFLOW / f"{name}_data.npz") for name in ("mq", "JstarPhi"))
    assert np.array_equal(data.parameters[:], values["m_data"])
    assert np.array_equal(data.outputs[:], values["q_data"])
    assert np.allclose(data.jacobians[:], derivatives["JstarPhi_data"].swapaxes(1, 2), 1e-6, 0)
    assert "no prior" in data.description.jacobian_norm


def test_jacobians_by_their_singular_values(folder, tmp_path):
    u, sigma, vt = np.linalg.svd(J, full_matrices=False)
    np.savez(folder / "Jsvd_data.npz", U_data=u, sigma_data=sigma, V_data=vt.swapaxes(1, 2))
    assert_holds(import_dataset(folder, tmp_path / "out"), J)


@pytest.mark.parametrize("weighted", [False, True])
def test_jacobians_in_an_input_basis(folder, tmp_path, weighted):
    psi = np.linalg.qr(M.T)[0]
    weights = np.linspace(1, 2, 9)[:, None] if weighted else 1.0
    decoder, encoder = psi / weights, psi * weights
    known = encoder if weighted else np.array(Trap())
    np.savez(folder / "JPsi_data.npz", JPsi_data=J @ decoder, Psi=decoder, input_encoder=known)
    assert_holds(import_dataset(folder, tmp_path / "out"), J @ decoder @ encoder.T)


def test_jacobians_in_the_pod_of_a_full_state(folder, tmp_path):
    vectors, weights = np.linalg.qr(Q.T)[0][:, :2], np.linspace(1, 2, 4)[:, None]
    decoder, encoder = vectors / weights, vectors * weights
    (folder / "POD").mkdir()
    for name, array in {"decoder": decoder, "encoder": encoder, "shift": Q[0]}.items():
        np.save(folder / "POD" / f"POD_{name}.npy", array)
    transposed = J.swapaxes(1, 2) @ encoder
    np.savez(folder / "JstarPhi_data.npz", JstarPhi_data=transposed, MPhi=np.array(Trap()))
    assert_holds(import_dataset(folder, tmp_path / "out"), decoder @ encoder.T @ J)


def test_a_folder_without_jacobians(folder, tmp_path):
    assert not import_dataset(folder, tmp_path / "out").has_jacobians


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_npz_file_in_fortran_order_and_other_letter_case(tmp_path, save):
    save(tmp_path / "a.npz", **{key.title(): np.asfortranarray(a) for key, a in PLAIN.items()})
    assert_holds(import_dataset(tmp_path / "a.npz", tmp_path / "out"), J)


def test_an_hdf5_file_with_its_own_names(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["in/m"], file["q"], file["J"] = M, Q, J
    names = ImportSettings(parameters="in/m", outputs="q", jacobians="J", jacobian_dtype="float64")
    data = import_dataset(tmp_path / "a.h5", tmp_path / "out", settings=names)
    assert np.array_equal(data.jacobians[:], J)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"m": M, "outputs": Q}, "no numeric array named 'parameters'.*--set parameters=NAME"),
        (PLAIN | {"outputs": Q[:4]}, r"shape \(4, 4\), and must be \(5, dQ\)"),
        (PLAIN | {"jacobians": J.swapaxes(1, 2)}, r"must be \(5, 4, 9\)"),
        (PLAIN | {"outputs": np.where(Q[3, 1] == Q, np.nan, Q)}, "outputs of sample 3.*NaN"),
        (PLAIN | {"jacobians": J * 1e60}, "sample 0.*jacobian_dtype=float64"),
        (PLAIN | {"parameter_coordinates": np.full((9, 2), np.nan)}, "coordinates.*NaN"),
        ({"parameters": M, "outputs": Q, "dq": J}, "--set jacobians=dq"),
        (PLAIN | {"outputs": np.array([Trap()] * 5)}, "no numeric array named 'outputs'"),
    ],
)
def test_bad_arrays_are_refused_and_leave_nothing(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(InputError, match=message):
        import_dataset(tmp_path / "a.npz", tmp_path / "out")
    assert not list(tmp_path.glob("out/*"))


def test_a_truncated_file_is_refused(tmp_path):
    np.savez(file := tmp_path / "a.npz", **PLAIN)
    file.write_bytes(file.read_bytes()[:1000])
    with pytest.raises(InputError, match="Is the file complete"):
        import_dataset(file, tmp_path / "out")


def test_an_absurd_size_is_refused_unread(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive, archive.open("m.npy", "w") as member:
        header = {"descr": "<f8", "fortran_order": False, "shape": (10**9, 10**9)}
        np.lib.format.write_array_header_1_0(member, header)
    with pytest.raises(InputError, match="more than it holds"):
        import_dataset(tmp_path / "a.npz", tmp_path / "out")


def test_an_import_never_overwrites(tmp_path):
    import_dataset(PLAIN, tmp_path)
    with pytest.raises(InputError, match="already holds a dataset"):
        import_dataset(PLAIN, tmp_path)


def test_an_import_clears_what_a_killed_one_left(tmp_path):
    (left := tmp_path / ".importabc.partial").mkdir()
    (left / "shard-000000000-0.h5").touch()
    assert_holds(import_dataset(PLAIN, tmp_path), J)
    assert not left.exists()


def test_a_mapping_may_hold_lists_and_masked_arrays(tmp_path):
    assert_holds(import_dataset(PLAIN | {"outputs": Q.tolist(), "note": None}, tmp_path / "a"), J)
    with pytest.raises(InputError, match=r"outputs of sample 3.*NaN"):
        import_dataset(PLAIN | {"outputs": np.ma.masked_equal(Q, Q[3, 1])}, tmp_path / "b")


def test_more_indices_than_an_old_hdf5_attribute_holds(tmp_path):
    m = np.arange(9000.0)[:, None]
    data = import_dataset({"parameters": m, "outputs": m}, tmp_path)
    assert len(data.shards) == 1
    assert np.array_equal(data.outputs[:, 0], data.indices)


def test_a_folder_with_files_of_two_runs_is_refused(folder, tmp_path):
    np.savez(folder / "JstarPhi_data.npz", JstarPhi_data=J.swapaxes(1, 2)[:4], Phi=np.eye(4))
    with pytest.raises(InputError, match=r"JstarPhi_data.npz has the shape \(4, 9, 4\)"):
        import_dataset(folder, tmp_path / "out")
