import errno
import os
import shutil

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import toy
from dinokit.data import DatasetError, import_dataset, open_dataset
from dinokit.data.store.hdf5 import DamagedFileError, creating
from dinokit.data.store.lazy import LazyArray
from dinokit.data.store.shards import ShardWriter

seeded = settings(derandomize=True, deadline=None, max_examples=40, database=None)


@pytest.fixture
def copy(toy_data, tmp_path):
    return shutil.copytree(toy_data.path, tmp_path / "copy")


def test_rows_hold_what_the_model_gave(toy_data):
    model = toy.Toy()
    assert len(toy_data.shards) > 3
    for index in (0, 77, 199):
        at_m = model.linearize(m := model.prior.sample(np.random.default_rng([0, index])))
        assert np.array_equal(toy_data.parameters[index], m)
        assert np.array_equal(toy_data.outputs[index], at_m.value)
        assert np.array_equal(toy_data.jacobians[index], at_m.jacobian().astype(np.float32))


@seeded
@given(
    key=st.one_of(
        st.integers(-200, 199),
        st.slices(200),
        st.lists(st.integers(-200, 199), min_size=1, max_size=30),
        st.tuples(st.slices(200), st.integers(0, 5)),
    )
)
def test_indexing_follows_numpy(toy_data, key):
    assert np.array_equal(toy_data.jacobians[key], toy_data.jacobians[:][key])


@seeded
@given(rows=st.slices(200), size=st.integers(1, 10**5))
def test_batches_of_a_subset_hold_each_row_once(toy_data, rows, size):
    parts = [batch.indices for batch in toy_data.subset(rows).batches(size)]
    assert [int(i) for part in parts for i in part] == list(range(200))[rows]


def test_large_rows_come_back_whole(tmp_path):
    m = np.random.default_rng(0).standard_normal((3, 2**15))
    data = import_dataset({"parameters": m, "outputs": m[:, :2]}, tmp_path)
    assert np.array_equal(data.parameters[:], m)


def test_a_row_past_the_end_is_an_index_error(toy_data):
    with pytest.raises(IndexError):
        toy_data.outputs[200]


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_data_loader_workers_match_none(toy_data, start):
    some = toy_data.subset(slice(40))
    some.description.prior.apply_covariance(np.ones((49, 1)))  # Leaves a factorization behind.
    loader = DataLoader(some, batch_size=7, num_workers=2, multiprocessing_context=start)
    for ours, plain in zip(loader, DataLoader(some, batch_size=7), strict=True):
        assert all(torch.equal(ours[name], plain[name]) for name in plain)


def test_rows_are_in_index_order_and_a_repeated_sample_counts_once(tmp_path):
    toy.write_dataset(tmp_path, 10, start=20)
    toy.write_dataset(tmp_path, 10, start=0)
    data = toy.write_dataset(tmp_path, 10, start=5)
    assert data.indices.tolist() == [*range(15), *range(20, 30)]


def test_a_failure_takes_no_row(copy):
    with ShardWriter(copy, open_dataset(copy).header.fingerprint) as writer:
        writer.add_failure(200, "no convergence")
    data = open_dataset(copy)
    assert (len(data), data.failures) == (200, {200: "no convergence"})


def test_a_flipped_bit_is_found_when_its_row_is_read(copy):
    shard = min(copy.glob("shard-*.h5"))
    with h5py.File(shard) as file:
        offset = file["outputs"].id.get_offset()
    content = bytearray(shard.read_bytes())
    content[offset] ^= 1
    shard.write_bytes(content)
    with pytest.raises(DatasetError, match="sample 0 fail their checksum"):
        open_dataset(copy).outputs[:]


@pytest.mark.parametrize("pattern", ["shard-*.h5", "dataset.h5"])
@pytest.mark.parametrize("kept", [0.0, 0.3, 0.99])
def test_a_truncated_file_is_named(copy, pattern, kept):
    file = min(copy.glob(pattern))
    file.write_bytes(file.read_bytes()[: int(kept * file.stat().st_size)])
    with pytest.raises(DatasetError, match=f"{file.name} is damaged"):
        open_dataset(copy)


@pytest.mark.parametrize("pattern", ["shard-*.h5", "dataset.h5"])
def test_a_newer_format_asks_for_an_upgrade(copy, pattern):
    with h5py.File(min(copy.glob(pattern)), "r+") as file:
        file.attrs["format_version"] = 99
    with pytest.raises(DatasetError, match=r"version 99.*Upgrade"):
        open_dataset(copy)


@pytest.mark.parametrize(
    ("pattern", "name"), [("shard-*.h5", "outputs"), ("dataset.h5", "description/prior/mean")]
)
def test_an_absurd_size_is_refused_unread(copy, pattern, name):
    with h5py.File(min(copy.glob(pattern)), "r+") as file:
        rows = len(file[name])
        del file[name]
        file.create_dataset(name, (rows, 10**13), float, chunks=(1, 8))
    with pytest.raises(DatasetError, match="more than the file holds"):
        open_dataset(copy)


def test_a_shard_of_another_dataset_is_refused(copy, tmp_path):
    other = toy.write_dataset(tmp_path / "other", 3, seed=1)
    shutil.copy(other.shards[0].path, copy)
    with pytest.raises(DatasetError, match="belongs to another dataset"):
        open_dataset(copy)


def test_a_missing_dataset_says_what_to_give(tmp_path):
    with pytest.raises(DatasetError, match=r"no such folder.*--out"):
        open_dataset(tmp_path / "none")


def test_a_row_costs_the_same_however_many_there_are():
    rows = LazyArray((10**15,), np.dtype(int), lambda wanted: wanted)
    assert (rows[-1], rows[5:7].tolist(), rows[np.array([9])]) == (10**15 - 1, [5, 6], [9])


def test_a_file_that_the_user_has_open_is_not_damaged(copy):
    with h5py.File(min(copy.glob("shard-*.h5"))) as shard, h5py.File(copy / "dataset.h5"):
        assert np.array_equal(open_dataset(copy).outputs[0], shard["outputs"][0])


def test_a_lack_of_file_handles_is_not_damage(toy_data, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EMFILE, "Unable to open file")

    monkeypatch.setattr(h5py, "File", refuse)
    with pytest.raises(DatasetError, match="too many open files") as caught:
        toy_data.outputs[0]
    assert not isinstance(caught.value, DamagedFileError)


@pytest.mark.parametrize(
    "edit",
    [
        lambda file: file.attrs.update(indices=file.attrs["indices"] + np.nan),
        lambda file: file.attrs.update(indices=file.attrs["indices"][1:]),
        lambda file: file.attrs.update(failures="[]"),
        lambda file: file.attrs.update(format_version=np.inf),
        lambda file: file.pop("checksums/parameters"),
        lambda file: file.update(outputs=file.pop("outputs")[:, 0]),
    ],
)
def test_a_shard_with_other_contents_is_damaged(copy, edit):
    with h5py.File(min(copy.glob("shard-*.h5")), "r+") as file:
        edit(file)
    with pytest.raises(DamagedFileError):
        open_dataset(copy)


@pytest.mark.parametrize("is_refused", [False, True])
def test_a_large_file_is_the_same_with_and_without_direct_writes(tmp_path, monkeypatch, is_refused):
    def refuse(name, flags, *rest, usual=os.open):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        return usual(name, flags, *rest)

    if is_refused:
        monkeypatch.setattr(os, "open", refuse)
    rng = np.random.default_rng(0)
    arrays = {"wide": rng.random((3, 601, 599)).mT, "one": rng.random(3), "none": np.ones((3, 0))}
    with creating(tmp_path / "a.h5", stacks={k: list(v) for k, v in arrays.items()}) as file:
        file["first"] = [1, 2]
    with h5py.File(tmp_path / "a.h5") as file:
        assert all(np.array_equal(file[name], arrays[name]) for name in arrays)
        assert list(file["first"]) == [1, 2]


def test_jacobians_that_do_not_fit_their_samples_are_refused(tmp_path):
    fingerprint = toy.write_dataset(tmp_path, 0).header.fingerprint
    with ShardWriter(tmp_path, fingerprint) as writer:
        writer.add(0, {"parameters": np.ones(49), "outputs": np.ones(6), "jacobians": np.eye(6)})
    with pytest.raises(DatasetError, match=r"must have \(6, 49\)"):
        open_dataset(tmp_path)
