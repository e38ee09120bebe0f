"""The arrays of a user's HDF5 file, which may be links, virtual or only partly written."""

import os
import re
from collections import defaultdict, deque
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from dinokit.data.store.hdf5 import open_unlocked
from dinokit.data.support.errors import InputError


def hdf5_entries(file: h5py.File) -> dict[str, Any]:
    """Return each array by its path, or else why it cannot be read. Links are followed."""
    entries: dict[str, Any] = {}
    waiting, seen = deque([("", file)]), set()
    while waiting:
        prefix, group = waiting.popleft()
        if group in seen:
            continue
        seen.add(group)
        for key in group:
            name, link = f"{prefix}{key}", group.get(key, getlink=True)
            is_own = isinstance(link, h5py.HardLink)
            item = group[key] if is_own else group.get(key)
            if item is None:
                target = getattr(link, "filename", link.path)
                entries[name] = f"is a link to {target}, which cannot be opened. Restore it"
            elif isinstance(item, h5py.Group):
                # Linked groups come last, so that a group keeps its own name.
                (waiting.appendleft if is_own else waiting.append)((f"{name}/", item))
            elif isinstance(item, h5py.Dataset) and item.shape is not None:
                entries[name] = item
    return entries


class Stacked:
    """The arrays of one name in numbered groups, each of which holds one sample."""

    def __init__(self, members: list[h5py.Dataset]) -> None:
        self.members, self.dtype = members, members[0].dtype
        self.shape = (len(members), *members[0].shape)

    def __getitem__(self, key: Any) -> np.ndarray:
        rows, *rest = key if isinstance(key, tuple) else (key,)
        return np.array([member[tuple(rest)] for member in self.members[rows]])


def with_stacks(entries: dict[str, Any]) -> dict[str, Any]:
    """Put `data` before the arrays `0000/data`, `0001/data` and so on, as PDEBench has them."""
    groups: dict[str, dict[int, Any]] = defaultdict(dict)
    for name, entry in entries.items():
        if found := re.fullmatch(r"(?:sample_?)?(\d+)/(.+)", name):
            groups[found[2]][int(found[1])] = entry
    stacks: dict[str, Any] = {}
    numbers = sorted(set().union(*groups.values()))
    for name, members in groups.items():
        kinds = {e.shape if isinstance(e, h5py.Dataset) else None for e in members.values()}
        if len(members) == len(numbers) and len(kinds) == 1 and None not in kinds:
            stacks[name] = Stacked([members[number] for number in numbers])
        else:
            stacks[name] = "is not in every numbered group with the same shape. Complete the file"
    return stacks | entries


def require_written(array: h5py.Dataset, label: str, *, axis: int = 0) -> None:
    """Refuse an array with rows that hold nothing, for which HDF5 would give zeros."""
    if array.ndim == 0 or array.size == 0:
        return
    done, axis = 0, axis if array.chunks else 0
    for start, stop in sorted(_written_rows(array, label, axis)):
        if start > done:
            break
        done = max(done, stop)
    if done < array.shape[axis]:
        raise InputError(
            f"{label} claims the shape {array.shape}, but row {done} was never written. Finish "
            "the file, or cut the array to the rows that it has."
        )


def _written_rows(array: h5py.Dataset, label: str, axis: int) -> set[tuple[int, int]]:
    """Return the start and stop of each run of rows that has any storage."""
    count = array.shape[0]
    if array.is_virtual:
        plan = array.id.get_create_plist()
        return {_mapped_rows(array, plan, n, label) for n in range(plan.get_virtual_count())}
    if array.chunks:
        starts: set[int] = set()
        array.id.chunk_iter(lambda chunk: starts.add(chunk.chunk_offset[axis]))
        return {(start, start + array.chunks[axis]) for start in starts}
    size = array.id.get_storage_size()
    if array.external and all(Path(name).is_file() for name, _, _ in array.external):
        size = sum(min(n, Path(name).stat().st_size - at) for name, at, n in array.external)
    return {(0, size // (array.size // count * array.id.get_type().get_size()))}


def _mapped_rows(array: h5py.Dataset, plan: Any, number: int, label: str) -> tuple[int, int]:
    """Return the rows that one source of a virtual array gives, or raise if it is missing."""
    file, name = plan.get_virtual_filename(number), plan.get_virtual_dsetname(number)
    if "%b" in file + name:  # A numbered series, which ends where its files do.
        return 0, array.shape[0]
    file, name = file.replace("%%", "%"), name.replace("%%", "%")
    if not _has_source(array, file, name):
        raise InputError(
            f"{label} takes values from {name} in {file}, which cannot be opened. Restore that "
            "file, and keep it beside this one."
        )
    first, last = plan.get_virtual_vspace(number).get_select_bounds() or ((0,), (-1,))
    return first[0], last[0] + 1


def _has_source(array: h5py.Dataset, file: str, name: str) -> bool:
    """Look where HDF5 does."""
    if file == ".":
        return name in array.file
    own, given = str(Path(array.file.filename).parent), Path(file)
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", own).split(os.pathsep)
    folders = [*filter(None, prefixes), own, ".", str(Path(array.file.filename).resolve().parent)]
    places = [given] if given.is_absolute() else []
    places += [Path(folder, given.name if given.is_absolute() else given) for folder in folders]
    for place in places:
        if place.is_file():
            with open_unlocked(place) as source:
                return name in source
    return False
