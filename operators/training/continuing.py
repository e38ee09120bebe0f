"""Training that starts from the weights of an earlier operator."""

import copy
from typing import Any

import numpy as np

from dinokit.data import Dataset, InputError
from dinokit.operators.evaluation import require_same_spaces
from dinokit.operators.operator import Operator
from dinokit.operators.training.split import Split, unseen

_FIXED = ("architecture", "width", "depth", "modes", "input_rank", "output_rank", "standardize")
_INHERITED = ("recipe", "test_samples", "standardize")


def inherited_settings(start: Operator, given: dict[str, Any]) -> dict[str, Any]:
    """Return the given settings, with the network, the recipe and the split of `start`."""
    record = start.training_record
    own = {name: record[name] for name in _INHERITED if record.get(name) is not None}
    if start.architecture is not None:
        own |= dict(start.architecture)
        own["architecture"] = own.pop("kind")
    ranks = {"input_rank": start.input_basis.rank, "output_rank": start.output_basis.rank}
    for name in _FIXED:
        if name in own | ranks and given.get(name) not in (None, kept := (own | ranks)[name]):
            raise InputError(
                f"The model to start from has {name} = {kept!r}, which cannot become "
                f"{given[name]!r}. Leave the setting out, or train a new model."
            )
    return own | {name: value for name, value in given.items() if value is not None}


def split_for(start: Operator, data: Dataset, split: Split) -> Split:
    """Keep what has tested `start` out of training, and what has trained it out of the test."""
    require_same_spaces(start, data)
    space = start.description.parameters
    training = unseen(split.training, start.tested, space)
    if len(training) < 2:
        raise InputError(
            f"{data.path} has {len(training)} samples besides test samples, of this run or of the "
            "model to start from. Generate more."
        )
    is_test = ~np.isin(data.indices, unseen(data, start.tested, space).indices)
    test = data.subset(is_test | np.isin(data.indices, split.test.indices))
    return Split(training, unseen(test, start.seen, space))


def continued(start: Operator, data: Dataset) -> Operator:
    """Return a copy of `start` to train on `data`, whose prior it takes."""
    operator = copy.deepcopy(start).to("cpu").float()
    if data.description.prior is not None:
        operator.description = start.description.replace(prior=data.description.prior)
    return operator
