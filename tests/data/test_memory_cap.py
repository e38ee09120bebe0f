"""The commands on bad files, in a process that has 512 MB to spare."""

import json
import shutil
import zipfile

import h5py
import numpy as np

from launch import Outcome, python

CAPPED = """
import contextlib, io, json, resource, sys
from pathlib import Path
import dinokit.data
from dinokit.cli.main import main

cap = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + 2**29
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for words in json.loads(sys.argv[1]):
    sys.argv = ["dinokit", *words.split()]
    with contextlib.redirect_stderr(io.StringIO()) as message:
        try:
            main()
        except SystemExit as end:
            print(json.dumps([end.code, "", message.getvalue()]))
"""
ABSURD = {"descr": "<f8", "fortran_order": False, "shape": (10**9, 10**6)}


def write_bad_imports(folder):
    with h5py.File(folder / "long.h5", "w") as file:
        for name in ("parameters", "outputs"):
            file.create_dataset(name, (10**12, 4), float, chunks=(8, 4))[:8] = 1.0
    with h5py.File(folder / "wide.h5", "w") as file:
        for name in ("parameters", "outputs"):
            file.create_dataset(name, (2, 10**9), float, chunks=(2, 8))[:, :8] = 1.0
    with (folder / "claims.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, ABSURD)
    for name in ("claims", "newer", "cut", "nan"):
        (folder / name).mkdir()
        np.savez(folder / name / "mq_data.npz", m_data=np.ones((2, 3)), q_data=np.ones((2, 1)))
    with zipfile.ZipFile(folder / "claims/JPsi_data.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(folder / "claims.npy", "JPsi_data.npy")
    with zipfile.ZipFile(folder / "newer/JPsi_data.npz", "w") as archive:
        archive.writestr("JPsi_data.npy", np.lib.format.magic(9, 0))
    (folder / "cut/Jsvd_data.npz").write_bytes((folder / "cut/mq_data.npz").read_bytes()[:300])
    np.savez(folder / "nan/JstarPhi_data.npz", JstarPhi_data=np.full((2, 3, 1), np.nan), Phi=[[1]])
    (folder / "old.mat").write_bytes(b"MATLAB 5.0 MAT-file")
    (folder / "blob.txt").write_text("x" * 200_000)
    causes = {
        "long.h5": "row 8 was never written",
        "wide.h5": "more memory than this job has",
        "claims.npy": "Is the file complete?",
        "claims": "more than it holds",
        "newer": "unknown NPY version",
        "cut": "Is the file complete?",
        "nan": "jacobians of sample 0",
        "old.mat": "truncated",
        "blob.txt": "is not a table",
    }
    return {f"import {source} --out out": cause for source, cause in causes.items()}


def write_bad_datasets(folder, good):
    def edit(name, pattern):
        return h5py.File(min(shutil.copytree(good, folder / name).glob(pattern)), "r+")

    with edit("sums", "shard-*") as file:
        del file["checksums/outputs"]
        file["checksums"].create_dataset("outputs", (10**12,), "u4", chunks=(8,))
    with edit("matrix", "dataset.h5") as file:
        file["description/prior/weight/shape"][:] = 10**12
    with edit("version", "dataset.h5") as file:
        file.attrs["format_version"] = 99
    causes = {"sums": "more than the file holds", "matrix": "is damaged", "version": "Upgrade"}
    return {f"info {name}": cause for name, cause in causes.items()}


def test_each_bad_file_gives_one_message(toy_data, tmp_path):
    cases = write_bad_imports(tmp_path) | write_bad_datasets(tmp_path, toy_data.path)
    lines = python(CAPPED, json.dumps(list(cases)), cwd=tmp_path).succeeded().out.splitlines()
    for line, cause in zip(lines, cases.values(), strict=True):
        Outcome(*json.loads(line)).refused(cause)
    assert not list(tmp_path.glob("out/*"))
