"""Parameters that are updated together, and keeping such bundles in step with the optimizer."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping, Sequence
from operator import is_
from typing import Any

import torch
from torch import Tensor

from .kernel import working_dtype

State = dict[str, Any]


class Bundle:
    """Holds each kind of state as one tensor, of which `optimizer.state` has views."""

    shards = 1
    """Among how many processes the sums over these weights are split."""
    size: int

    def __init__(
        self, group: int, params: list[Tensor], states: list[State], kinds: Sequence[str]
    ) -> None:
        self.group, self.params, self.states, self.kinds = group, params, states, list(kinds)
        self.device, self.dtype = params[0].device, working_dtype(params[0].dtype)
        self._description = _describe(params[0])

    def is_current(self, state: Mapping[Tensor, State]) -> bool:
        """Return whether nobody has moved the parameters or replaced their state."""
        views = map(dict.get, self._holders, self._names, strict=True)
        return (
            _describe(self.params[0]) == self._description
            and all(map(is_, map(state.get, self.params), self.states, strict=True))
            and all(map(is_, views, self._views, strict=True))
        )

    def _remember_views(self, names: Sequence[str]) -> None:
        self._holders = [state for _ in names for state in self.states]
        self._names = [name for name in names for _ in self.states]
        self._views = list(map(dict.get, self._holders, self._names, strict=True))


class Layout:
    """The bundles of the parameters that have gradients. Each is kept for as long as it serves."""

    def __init__(self) -> None:
        self.bundles: list[Bundle] = []
        self.alike: list[list[Bundle]] = []
        """The same, sorted by their group, type, device and step counts, and so by coefficients."""
        self.weights = 0
        self._known: Any = None

    def arrange(
        self,
        direction: Any,
        groups: Sequence[dict[str, Any]],
        active: list[list[Tensor]],
        kinds: list[list[str]],
        state: MutableMapping[Tensor, State],
    ) -> None:
        """Have the direction bundle each group's active parameters, which allocates their state."""
        wanted = [list(map(id, params)) for params in active], kinds
        if wanted == self._known and all(bundle.is_current(state) for bundle in self.bundles):
            return
        earlier = {tuple(map(id, bundle.params)): bundle for bundle in self.bundles}
        self.bundles = []
        for group, params in enumerate(active):
            for param in params:
                state[param].setdefault("step", 0)
                state[param].setdefault("samples", 0)
            for members in direction.members(groups[group], params, state):
                found = earlier.pop(tuple(map(id, members)), None)
                serves = found is not None and (found.group, found.kinds) == (group, kinds[group])
                if found is None or not (serves and found.is_current(state)):
                    states = [state[param] for param in members]
                    found = direction.bundle(group, groups[group], members, states, kinds[group])
                self.bundles.append(found)
        self._release_idle_state(active, state)
        self.alike = _sort_alike(self.bundles)
        self.weights = sum(bundle.size for bundle in self.bundles)
        self._known = wanted

    def _release_idle_state(
        self, active: list[list[Tensor]], state: Mapping[Tensor, State]
    ) -> None:
        """Copy out the state of parameters without a gradient, which would pin its old bundle."""
        before = {key for keys in self._known[0] for key in keys} if self._known else set()
        idle = before - {id(param) for params in active for param in params}
        for param, entries in state.items():
            if id(param) in idle:
                entries.update({k: v.clone() for k, v in entries.items() if torch.is_tensor(v)})


def _sort_alike(bundles: Sequence[Bundle]) -> list[list[Bundle]]:
    alike: dict[tuple[object, ...], list[Bundle]] = defaultdict(list)
    for each in bundles:
        counts = each.states[0]["step"], each.states[0]["samples"]
        kind = type(each), each.params[0].dtype, each.device, each.shards
        alike[each.group, kind, counts].append(each)
    return list(alike.values())


def packed(
    params: list[Tensor],
    state: Mapping[Tensor, State],
    trait: Callable[[Tensor], Hashable],
    room: Callable[[Tensor], int],
) -> Iterator[list[Tensor]]:
    """Pack parameters of one type, device, step count and `trait`, up to `room` weights."""
    alike: dict[Hashable, list[list[Tensor]]] = defaultdict(lambda: [[]])
    filled: dict[Hashable, int] = defaultdict(int)
    for param in params:
        if param.numel() >= (limit := room(param)):
            yield [param]
            continue
        key = param.dtype, param.device, trait(param), state[param]["step"], state[param]["samples"]
        if filled[key] + param.numel() > limit:
            alike[key].append([])
            filled[key] = 0
        alike[key][-1].append(param)
        filled[key] += param.numel()
    for packs in alike.values():
        yield from packs


def _describe(param: Tensor) -> tuple[Any, ...]:
    return param.dtype, param.device, param.shape, param.stride()
