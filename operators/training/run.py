"""`train`: from a dataset to a trained operator with its test errors."""

import contextlib
import copy
import json
import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from dinokit.data import Dataset, InputError, import_dataset, open_dataset
from dinokit.data.store.model_file import read_model, write_tree
from dinokit.data.store.records import digest, pack
from dinokit.data.support.errors import StoppedError
from dinokit.data.support.progress import Progress, no_progress
from dinokit.operators.devices import choose_device
from dinokit.operators.evaluation import Evaluation, evaluate
from dinokit.operators.failures import learn_failures
from dinokit.operators.held_out import keep_test_samples
from dinokit.operators.networks.choice import NetworkFactory
from dinokit.operators.operator import Operator
from dinokit.operators.storage import load_operator, operator_from_tree, operator_tree
from dinokit.operators.training import continuing
from dinokit.operators.training.building import (
    build_operator,
    choose_network,
    in_bases_of,
    reduce_samples,
)
from dinokit.operators.training.checkpoints import Checkpoint
from dinokit.operators.training.choosing import Choice, choose_architecture
from dinokit.operators.training.coarse import add_difference, coarse_samples, learn_difference
from dinokit.operators.training.folder import RunFolder
from dinokit.operators.training.loop import DivergedError, Loop, Row
from dinokit.operators.training.nodal import few_rows
from dinokit.operators.training.optimizers import build_optimizer, optimizer_name
from dinokit.operators.training.processes import Processes, joining
from dinokit.operators.training.settings import RUNTIME_SETTINGS, TrainingSettings
from dinokit.operators.training.split import Split, split_dataset, with_signatures


@dataclass(frozen=True)
class TrainingResult:
    """What `train` returns.

    >>> m = np.random.default_rng(0).standard_normal((20, 3))
    >>> result = train({"parameters": m, "outputs": m[:, :2]}, epochs=2)
    >>> len(result.history), len(result.test.indices)
    (2, 2)
    """

    operator: Operator
    history: list[Row]
    """One row for each epoch, as in `history.csv`."""
    test: Evaluation | None
    """The errors on the held-out samples, if there are any."""
    reason: str = ""
    """What was measured to choose the architecture, if anything was."""

    @property
    def summary(self) -> str:
        """What was trained, in a sentence or two."""
        operator, record = self.operator, self.operator.training_record
        ranks = len(operator.reduced.input_scale), len(operator.reduced.output_scale)
        network = "your network"
        if (own := operator.architecture) is not None:
            network = f"the {own.kind} network of {own.depth} layers of {own.width}"
        kind = "nodal values" if operator.input_basis.is_sparse else "basis coordinates"
        coarse = f" and {count} coarse ones" if (count := record.get("coarse_samples")) else ""
        return (
            f"Trained {network}, from {ranks[0]} {kind} to {ranks[1]}, for {record['epochs']} "
            f"epochs on {record['training_samples']} samples{coarse}."
        ) + (f" For the choice of network: {self.reason}." if self.reason else "")


def train(
    data: Dataset | str | os.PathLike[str] | Mapping[str, Any],
    out: str | os.PathLike[str] | None = None,
    *,
    start: Operator | str | os.PathLike[str] | None = None,
    network: NetworkFactory | nn.Module | None = None,
    progress: Progress = no_progress,
    **settings: Any,
) -> TrainingResult:
    """Train an operator, or resume the same run in the folder `out`.

    `data` is a dataset, its folder, or a mapping of the arrays `parameters`, `outputs` and, if
    known, `jacobians`. `settings` are the fields of `TrainingSettings`. `network` is a module of
    your own, or a function of the two ranks that builds one. Under `torchrun`, or in a running
    process group, this is collective.

    `start` is an operator, or its file or folder, whose weights are trained on in a copy. Its test
    samples stay out of training, and its training samples out of the test. `progress` is called
    with a stage's name, the work done and the whole work.

        >>> m = np.random.default_rng(0).standard_normal((40, 3))
        >>> result = train({"parameters": m, "outputs": 5 + m[:, :2]}, epochs=2)
        >>> len(result.history), result.test.indices
        (2, array([ 9, 19, 29, 39]))
    """
    if start is not None and not isinstance(start, Operator):
        own = settings.get("architecture") and choose_network(TrainingSettings(**settings), network)
        start = load_operator(start, network=network or (own if callable(own) else None))
    if start is not None:
        settings = continuing.inherited_settings(start, settings)
        network = None if start.architecture else copy.deepcopy(start.reduced.network)
    given = TrainingSettings(**settings)
    with contextlib.ExitStack() as stack:
        processes = stack.enter_context(joining(given.device, None if out is None else Path(out)))
        if isinstance(data, Mapping):
            arrays = {name: _as_array(values) for name, values in data.items()}
            data = import_dataset(arrays, stack.enter_context(tempfile.TemporaryDirectory()))
        data = data if isinstance(data, Dataset) else open_dataset(data)
        split = split_dataset(data, given)
        training, test = split if start is None else continuing.split_for(start, data, split)
        choice = Choice()
        if network is None and start is None:
            choice = processes.on_first(lambda: choose_architecture(training, given))
        s = _resolve(
            given.replace(architecture=choice.architecture or given.architecture), training
        )
        folder = None if out is None else RunFolder(Path(out))
        if folder is not None:
            processes.on_first(lambda: stack.enter_context(folder.reserved()))
        stack.enter_context(
            torch.random.fork_rng([processes.device] * (processes.device.type == "cuda"))
        )
        run = _Run(data, Split(training, test), start, s, network, folder, processes, progress)
        operator, history = run.complete()
        report = processes.on_first(
            lambda: evaluate(operator, test, progress=progress) if test else None
        )
    return TrainingResult(operator, history, report, choice.reason)


def check_settings(settings: TrainingSettings) -> None:
    """Raise now for a wrong name that `train` would meet only once it has its data."""
    s = settings.resolved(2, has_jacobians=True)
    choose_device(s.device)
    choose_network(s, None)
    optimizer_name(s.optimizer or "")


def _as_array(values: Any) -> np.ndarray:
    return values.numpy(force=True) if isinstance(values, torch.Tensor) else np.asarray(values)


def _resolve(given: TrainingSettings, training: Dataset) -> TrainingSettings:
    s = given.resolved(len(training), has_jacobians=training.has_jacobians)
    if coarse := coarse_samples(training, s.coarse_samples):
        # The run is as long as all samples call for, and only fine ones can validate it.
        s = given.replace(validation_samples=s.validation_samples).resolved(
            len(training) + len(coarse.others), has_jacobians=training.has_jacobians
        )
    s = s.replace(coarse_samples=len(coarse.others) if coarse else 0)
    if not training.has_jacobians and (s.jacobian_loss != "none" or s.input_basis == "active"):
        raise InputError(
            f"{training.path} has no Jacobians, which a Jacobian loss and an active subspace need. "
            "Leave these settings out, or generate the data with Jacobians."
        )
    if len(training) - (s.validation_samples or 0) < 2:
        raise InputError(
            f"validation_samples = {s.validation_samples} leaves fewer than 2 of {len(training)} "
            "samples to train on. Lower it."
        )
    return s.replace(optimizer=optimizer_name(s.optimizer or ""))


class _Run:
    def __init__(
        self,
        whole: Dataset,
        split: Split,
        start: Operator | None,
        settings: TrainingSettings,
        network: NetworkFactory | nn.Module | None,
        folder: RunFolder | None,
        processes: Processes,
        progress: Progress,
    ) -> None:
        self._whole, (data, self._test), self._start = whole, split, start
        self._data, self._settings, self._network = data, settings, network
        self._folder, self._processes, self._progress = folder, processes, progress
        held = settings.validation_samples or 0
        self._validation, self._fitting = data.subset(slice(held)), data.subset(slice(held, None))
        self._coarse = coarse_samples(self._fitting, settings.coarse_samples)
        record = settings.model_dump(exclude={*RUNTIME_SETTINGS, "coarse_samples"})
        if coarse := self._coarse:
            self._fitting = self._fitting.followed_by(coarse.others)
            record["coarse_samples"] = len(coarse.others)
            record["coarse_checksum"] = coarse.twins.followed_by(coarse.others).checksum
        record |= {"architecture": "own"} if network is not None else {}
        record |= {"training_samples": len(data), "samples_checksum": data.checksum}
        if start is not None:
            record["start_checksum"] = digest(*pack(start.reduced.state_dict()))[:16]
        self._record = json.loads(json.dumps(record))

    def complete(self) -> tuple[Operator, list[Row]]:
        choice = choose_network(self._settings, self._network)
        tree = self._processes.on_first(self._starting_point)
        source = Path("the run") if self._folder is None else self._folder.path
        operator = operator_from_tree(tree, source, choice).to(self._processes.device)
        if "history" in tree:
            return operator.eval(), tree["history"]
        loop = self._loop(operator)
        if "loop" in tree:
            loop.restore(tree["loop"])
        if self._folder is None or self._processes.rank > 0:
            loop.run(log=lambda row: None, progress=self._progress)
        else:
            self._run_in(self._folder, loop, operator)
        return operator, loop.history

    def _starting_point(self) -> dict[str, Any]:
        """Return the finished model, the checkpoint or a new operator."""
        if (folder := self._folder) is not None:
            folder.require_same_run(self._record)
            for file in (folder.model, folder.checkpoint):
                if file.exists():
                    return read_model(file, torch.tensor)
        self._progress("Fitting bases", 0, 1)
        if self._start is None:
            operator = build_operator(self._fitting, self._settings, network=self._network)
            keep_test_samples(operator, self._test, self._validation)
        else:
            operator = continuing.continued(self._start, self._fitting)
            keep_test_samples(operator, self._test)
        operator.failures = learn_failures(self._whole, operator.input_basis) or operator.failures
        self._progress("Fitting bases", 1, 1)
        operator.seen = with_signatures(operator.seen, self._data, operator.description.parameters)
        operator.training_record = self._record | {"dataset": dict(self._data.header.settings)}
        build_optimizer(list(operator.parameters()), self._settings, torch.float32)  # A trial.
        if folder is not None:
            folder.claim(self._record)
        return operator_tree(operator)

    def _loop(self, operator: Operator) -> Loop:
        scratch = None if self._folder is None else self._folder.path
        s, progress = self._settings, self._progress
        samples = reduce_samples(operator, self._fitting, s, scratch=scratch, progress=progress)
        if coarse := self._coarse:
            difference = learn_difference(operator, coarse, s, self._processes, scratch, progress)
            add_difference(samples, difference, len(self._fitting) - len(coarse.others))
        validation = None
        if len(self._validation):
            validation = in_bases_of(operator, self._validation, jacobians=self._data.has_jacobians)
            validation = few_rows(validation) if operator.input_basis.is_sparse else validation
        return Loop(operator, samples, validation, self._settings, self._processes)

    def _run_in(self, folder: RunFolder, loop: Loop, operator: Operator) -> None:
        def state() -> dict[str, Any]:
            folder.write_history(loop.history)
            return operator_tree(operator) | {"loop": loop.state()}

        seconds = self._settings.checkpoint_seconds
        checkpoint = Checkpoint(folder.checkpoint, self._processes, seconds, state)
        if self._settings.tensorboard:
            folder.open_board(len(loop.history))
        checkpoint.save()
        try:
            loop.run(checkpoint=checkpoint, log=folder.log, progress=self._progress)
        except DivergedError as error:
            folder.write_history(loop.history)
            raise DivergedError(
                f"{error} Give that run another --out. The last good state is {folder.checkpoint}."
            ) from error
        except StoppedError as error:
            raise StoppedError(
                f"{error} The run is saved in {folder.path}: run the same command again to go on."
            ) from None
        finally:
            folder.close()
        folder.write_history(loop.history)
        write_tree(folder.model, operator_tree(operator) | {"history": loop.history})
        folder.checkpoint.unlink()
