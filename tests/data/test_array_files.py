"""Users' HDF5 and `.npz` files: linked, virtual, unfinished, damaged and large."""

import tracemalloc

import h5py
import numpy as np
import pytest

from dinokit.data import ImportSettings, InputError, import_dataset
from dinokit.data.readers import npz
from dinokit.data.readers.arrays import open_arrays
from dinokit.data.readers.parameters import open_parameter_rows

RNG = np.random.default_rng(0)
M, Q, J = RNG.random((6, 9)), RNG.random((6, 4)), RNG.random((6, 4, 9), dtype=np.float32)


@pytest.fixture
def imported(tmp_path):
    """Import an HDF5 file after `fill` has added to it. `other.h5` lies beside it."""
    with h5py.File(tmp_path / "other.h5", "w") as other:
        other["runs/J"] = J

    def run(fill, **names):
        with h5py.File(tmp_path / "a.h5", "w") as file:
            file["parameters"], file["outputs"] = M, Q
            fill(file)
        return import_dataset(tmp_path / "a.h5", tmp_path / "out", settings=ImportSettings(**names))

    return run


def virtual(file, source, rows=6):
    layout = h5py.VirtualLayout(J.shape, J.dtype)
    for row in range(rows):
        layout[row] = h5py.VirtualSource(source, "runs/J", J.shape)[row]
    file.create_virtual_dataset("jacobians", layout)


def half_written(file):
    file.create_dataset("jacobians", J.shape, J.dtype, chunks=(1, 2, 9))[:3] = J[:3]


def raw(file, rows):
    J[:rows].tofile(name := f"{file.filename}.raw")
    file.create_dataset("jacobians", J.shape, J.dtype, external=name)


WHOLE = {
    "external link": lambda file: file.update(jacobians=h5py.ExternalLink("other.h5", "runs/J")),
    "soft link": lambda file: file.update({"a/J": J, "jacobians": h5py.SoftLink("/a/J")}),
    "second name": lambda file: file.update(jacobians=file.create_dataset("a", data=J)),
    "virtual": lambda file: virtual(file, "other.h5"),
    "virtual, moved": lambda file: virtual(file, "/nowhere/other.h5"),
    "raw": lambda file: raw(file, 6),
    "beside oddities": lambda file: file.update(
        jacobians=J, empty=h5py.Empty("f"), loop=file["/"], gone=h5py.SoftLink("/none"), note="hi"
    ),
}
BROKEN = {
    "link to gone.h5": lambda file: file.update(jacobians=h5py.ExternalLink("gone.h5", "J")),
    "runs/J in gone.h5": lambda file: virtual(file, "gone.h5"),
    "row 0 was never written": lambda file: file.create_dataset("jacobians", J.shape, J.dtype),
    "row 3 was never written": half_written,
    "row 4 was never written": lambda file: virtual(file, "other.h5", rows=4),
    "row 5 was never written": lambda file: raw(file, 5),
    "type complex64": lambda file: file.update(jacobians=J + 1j),
}


@pytest.mark.parametrize("kind", WHOLE)
def test_jacobians_are_found_however_hdf5_stores_them(imported, kind):
    assert np.array_equal(imported(WHOLE[kind]).jacobians[:], J)


def test_an_array_in_a_linked_group(imported):
    link = h5py.ExternalLink("other.h5", "runs")
    data = imported(lambda file: file.update(more=link), jacobians="more/J")
    assert np.array_equal(data.jacobians[:], J)


@pytest.mark.parametrize("message", BROKEN)
def test_missing_values_become_neither_zeros_nor_a_dataset_without_jacobians(imported, message):
    with pytest.raises(InputError, match=message):
        imported(BROKEN[message])


def test_a_lone_array_may_have_two_names_and_an_open_file(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["fields"], file["latest"] = M, h5py.SoftLink("/fields")
    with h5py.File(tmp_path / "a.h5"), open_parameter_rows(tmp_path / "a.h5", 9) as rows:
        assert np.array_equal(rows[[5, 0]], M[[5, 0]])


def test_a_compressed_chunk_is_unpacked_once_for_all_its_rows(tmp_path, monkeypatch):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("m", data=M, chunks=(6, 1), compression="gzip")
    reads, read = [], h5py.Dataset.__getitem__
    monkeypatch.setattr(h5py.Dataset, "__getitem__", lambda *a: reads.append(a) or read(*a))
    with open_parameter_rows(tmp_path / "a.h5", 9) as rows:
        assert np.array_equal([rows[row] for row in range(6)], M)
    assert len(reads) == 1


def test_a_large_compressed_array_is_never_whole_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(npz, "_LARGEST_UNPACKED", 2**20)
    m = np.repeat(np.arange(1300.0)[:, None], 10_000, axis=1)
    np.savez_compressed(tmp_path / "a.npz", m=m)
    tracemalloc.start()
    with open_arrays(tmp_path / "a.npz") as arrays:
        rows = arrays.pick("m")
        found = [rows[row] for row in (1299, 0, 700)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.array_equal(found, m[[1299, 0, 700]])
    assert peak < 0.7 * m.nbytes


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_flipped_bit_in_an_npz_file_is_refused_or_harmless(tmp_path, save):
    save(file := tmp_path / "a.npz", m=M[:2])
    content, refused = file.read_bytes(), 0
    for place in range(len(content)):
        file.write_bytes(content[:place] + bytes([content[place] ^ 4]) + content[place + 1 :])
        try:
            with open_arrays(file) as arrays:
                assert np.array_equal(arrays.pick("m")[:], M[:2])
        except InputError:
            refused += 1
    assert refused > len(content) / 2


@pytest.mark.parametrize("signature", [b"TREE", b"HEAP", b"SNOD"])
def test_damage_to_the_index_of_an_hdf5_file_is_refused(tmp_path, signature):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["parameters"], file["outputs"] = M, Q
    path.write_bytes(path.read_bytes().replace(signature, b"????"))
    with pytest.raises(InputError, match="Is the file complete"):
        import_dataset(path, tmp_path / "out")
