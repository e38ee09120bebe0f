"""Reads the states of SOAP and Muon that version 0.2 saved, when they belonged to `train`."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from .arguments import Group

_LARGEST_OLD_SIDE = 2048


def upgraded_soap(optimizer: Any, saved: dict[str, Any]) -> dict[str, Any]:
    """The first of all weights of one shape held their state, with no correction of the bias."""
    first = saved.get("param_groups", [{}])[0]
    if "rule" in first or "refresh" not in first or "eps" in first:
        return saved
    state: dict[int, dict[str, Any]] = {}
    groups, usual = [], 0.0
    for old, live in zip(saved["param_groups"], optimizer.param_groups, strict=True):
        alike = defaultdict(list)
        for key, param in zip(old["params"], live["params"], strict=True):
            if param.requires_grad:
                alike[_old_tile(param)].append((key, param))
        side = max([live["largest_side"], *(max(tile) for tile in alike if len(tile) == 2)])
        groups.append(group := live | old | {"largest_side": side})
        for tile, members in alike.items():
            if held := saved["state"].get(members[0][0]):
                usual += float(held["norm"]) ** 2 * (len(tile) == 2)
                counts = [_real(param).numel() // math.prod(tile) for _, param in members]
                parts = {k: v.split(counts) for k, v in held.items() if k not in ("step", "norm")}
                for place, (key, param) in enumerate(members):
                    own = {name: pieces[place] for name, pieces in parts.items()}
                    state[key] = _soap_state(optimizer, group, param, own, held["step"])
    steps = max((entry["step"] for entry in state.values()), default=0)
    groups[0].update(steps_taken=steps, usual_norm=usual**0.5)
    return {"state": state, "param_groups": groups}


def upgraded_muon(optimizer: Any, saved: dict[str, Any]) -> dict[str, Any]:
    """There were two of torch's optimizers: Muon for the matrices, and AdamW for the rest."""
    if saved.keys() != {"rest", "matrices"}:
        return saved
    live, rest, matrices = optimizer.param_groups[0], saved["rest"], saved["matrices"]
    (adam,), (muon,) = rest["param_groups"], matrices["param_groups"]
    group = live | {name: adam[name] for name in ("lr", "weight_decay")}
    steps = max((int(entry["step"]) for entry in rest["state"].values()), default=1)
    keys, state = {True: iter(muon["params"]), False: iter(adam["params"])}, {}
    for place, param in enumerate(live["params"]):
        is_matrix = param.ndim == 2
        if not (old := (matrices if is_matrix else rest)["state"].get(next(keys[is_matrix]))):
            continue
        if is_matrix:
            mean = old["momentum_buffer"] / (1 - muon["momentum"] ** steps)
            moments = {"mean": mean, "scale": mean.square()}
        else:
            moments = _corrected(old["exp_avg"], old["exp_avg_sq"], adam["betas"], steps)
        if (tile := optimizer._direction.tile(group, param)) is not None:
            moments = {"mean": tile.cut(moments["mean"])}
        state[place] = moments | {"step": steps, "samples": steps}
    group |= {"params": list(range(len(live["params"]))), "steps_taken": steps if state else 0}
    return {"state": state, "param_groups": [group]}


def _soap_state(
    optimizer: Any, group: Group, param: Tensor, old: dict[str, Tensor], step: int
) -> dict[str, Any]:
    tile = optimizer._direction.tile(group, param)
    state: dict[str, Any] = _corrected(old["mean"], old["square"], group["betas"], step)
    if tile == old["mean"].shape[1:]:
        for side in ("left", "right"):
            state[f"{side}_basis"] = old[f"{side[0]}_basis"]
            state[f"{side}_covariance"] = old[f"{side[0]}_gram"]
    else:
        if "l_basis" in old:
            left, right = old["l_basis"], old["r_basis"].mT
            state["mean"] = left @ state["mean"] @ right
            state["scale"] = left.square() @ state["scale"] @ right.square()
        for name, flat in state.items():
            whole = flat.reshape(_real(param).shape)
            whole = torch.view_as_complex(whole) if param.is_complex() else whole
            state[name] = whole if tile is None else tile.cut(whole)
    return state | {"step": step, "samples": step}


def _corrected(mean: Tensor, square: Tensor, betas: Any, step: int) -> dict[str, Tensor]:
    return {"mean": mean / (1 - betas[0] ** step), "scale": square / (1 - betas[1] ** step)}


def _old_tile(param: Tensor) -> tuple[int, ...]:
    shape = _real(param).shape
    if len(shape) != 2 or not 1 < min(shape) <= max(shape) <= _LARGEST_OLD_SIDE:
        return (math.prod(shape),)
    return shape[1] if shape[0] == 2 * shape[1] else shape[0], shape[1]


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
