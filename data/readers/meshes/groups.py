"""Which of a mesh file's arrays are tags, and the groups of a second file of facets."""

from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

import numpy as np
import scipy

from dinokit.data.readers.meshes import read_mesh_file
from dinokit.data.readers.meshes.content import BOOKKEEPING, Block, Group, MeshFile
from dinokit.data.readers.meshes.dolfin_xml import add_markers
from dinokit.data.support.errors import InputError
from dinokit.data.support.files import reading


def groups_of(
    content: MeshFile, facets: Path | None, chosen: Collection[str] | None
) -> list[Group]:
    """Return a file's own groups, and one for each whole number of the `chosen` cell data.

    If none are chosen, the cells and the facets each take the only such array that they have.
    """
    top, groups = content.dimension, content.groups
    if facets is not None and facets.name.lower().endswith((".xml", ".xml.gz")):
        content.blocks = [block for block in content.blocks if block.dimension == top]
        with reading(facets):
            add_markers(facets, content)
    elif facets is not None:
        groups = [group for group in groups if group.dimension != top - 1]
        groups += _take_facets(read_mesh_file(facets), content)
    arrays = {dimension: _whole_numbers(content, dimension) for dimension in (top, top - 1)}
    known = list(arrays[top] | arrays[top - 1])
    if unknown := [name for name in chosen or () if name not in known]:
        raise InputError(
            f"{content.path} has no cell data of whole numbers named {unknown[0]!r}. It has: "
            f"{', '.join(known) or 'none'}."
        )
    for dimension, found in arrays.items():
        names = [
            n for n in found if (not BOOKKEEPING.fullmatch(n) if chosen is None else n in chosen)
        ]
        if len(names) > 1:
            raise InputError(
                f"{content.path} has several arrays that may be the tags of its "
                f"{'cells' if dimension == top else 'facets'}: {', '.join(map(repr, names))}. "
                f"Choose one, as in read_mesh(path, tags={names[0]!r})."
            )
        for vertices, numbers in found[names[0]] if names else ():
            for number in np.unique(numbers).tolist():
                if abs(number) < 2**31:  # Legacy FEniCS marks the rest with its largest number.
                    name = content.names.get((dimension, number), "")
                    groups.append(Group(name, number, dimension, vertices[numbers == number]))
    return groups


def _whole_numbers(content: MeshFile, dimension: int) -> dict[str, list[tuple[np.ndarray, ...]]]:
    found: dict[str, list[tuple[np.ndarray, ...]]] = defaultdict(list)
    for block in content.blocks:
        for name, (values, *_) in block.data.items() if block.dimension == dimension else ():
            if values.dtype.kind in "iu" and values.size == len(block.nodes):
                found[name].append((block.vertices, values.ravel()))
    return dict(found)


def _take_facets(other: MeshFile, content: MeshFile) -> list[Group]:
    """Replace the facets by those of a file that may number its nodes in another way."""
    dimension = content.dimension - 1
    ours, theirs = (
        np.pad(f.points, ((0, 0), (0, 3 - f.points.shape[1]))) for f in (content, other)
    )
    used = np.unique(content.cells().vertices)
    distances, nearest = scipy.spatial.KDTree(ours[used]).query(theirs)
    nodes = np.arange(len(ours)) if np.array_equal(ours, theirs) else used[nearest]
    blocks = [block for block in other.blocks if block.dimension == dimension]
    if not blocks or any(
        distances[block.vertices].max() > 1e-5 * np.ptp(ours, axis=0).max() for block in blocks
    ):
        raise InputError(
            f"{other.path} does not hold facets of {content.path}. Write both from one mesh."
        )
    content.blocks = [block for block in content.blocks if block.dimension != dimension]
    content.blocks += [Block(block.shape, nodes[block.vertices], block.data) for block in blocks]
    content.names |= other.names
    own = (group for group in other.groups if group.dimension == dimension)
    return [group._replace(vertices=nodes[group.vertices]) for group in own]
