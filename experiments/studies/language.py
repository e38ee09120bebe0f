"""Perplexity against the learning rate for a decoder transformer, and the cost of each update."""

import math
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from dinokit.data import InputError
from dinokit.data.support.figures import panels
from dinokit.experiments.comparison import Comparison, ComparisonSettings, Metric
from dinokit.experiments.contenders import ContenderName
from dinokit.experiments.pretrained import weights_checksum
from dinokit.experiments.sensitivity import draw_curves
from dinokit.experiments.study import Count, Rates, Report, Several, half_decades
from dinokit.experiments.sweep import Sweep
from dinokit.experiments.text import Text, read_text
from dinokit.experiments.transformer import SIZES

_PERPLEXITY = Metric("loss", "perplexity", lambda loss: math.exp(min(loss, 700)), math.log(1.05))


class Options(ComparisonSettings):
    QUICK: ClassVar[dict[str, Any]] = {
        "steps": 30,
        "seeds": 1,
        "batch_size": 8,
        "held_out_tokens": 2048,
        "rates": (0.001, 0.03, 1.0),
    }

    size: Literal["tiny", "small", "70M", "160M", "410M"] = "tiny"
    model: str | None = None
    """A pretrained model to fine-tune instead: its name on Hugging Face, or its folder."""
    context: Count | None = None
    steps: Count = 1000
    held_out_tokens: Count = 2**20
    optimizers: Several[ContenderName] = Field(("adam", "momoadam", "ngnmd"), min_length=1)
    rates: Rates = half_decades(3e-4, 1)
    batch_size: Count = 16
    schedule: Literal["constant", "cosine"] = "cosine"
    beta2: float = Field(default=0.95, ge=0, lt=1)
    clip: float = Field(default=1.0, ge=0)

    @property
    def is_light(self) -> bool:
        return self.size == "tiny" and self.model is None


def task(options: Options, data: Path | None) -> Text:
    """`data` is a text file. `quick` can do without, and then reads Python's own help."""
    if data is None and not options.quick:
        raise InputError("The language experiment needs a text. Give one with --data FILE.")
    content = read_text(data) if data else np.frombuffer("".join(topics.values()).encode(), "u1")
    size = SIZES[options.size]
    size = size._replace(context=options.context or size.context)
    text = Text(content, size, options.held_out_tokens, options.model)
    if options.model is not None:
        text.checksum += weights_checksum(text.network)
    return text


def run(sweep: Sweep, options: Options, data: Path | None) -> Report:
    found = Comparison(sweep, task(options, data), options.steps, options, _PERPLEXITY)
    perplexity, (axes,) = panels(1)
    title = f"{options.model or options.size + ' transformer'}, {options.steps} steps"
    curves = found.curves(options.optimizers)
    draw_curves(axes, curves, title=title, ylabel="validation perplexity")
    updates, row = panels(count := len(options.optimizers), 2)
    for number, name in enumerate(options.optimizers):
        found.draw_records(row[number], name, "update_norm", "norm of the update")
        found.draw_records(row[count + number], name, "step_size", "effective step size")
    return Report(
        {title: found.summary()},
        {"perplexity": perplexity, "updates": updates},
        {"By rate": found.details()},
    )
