"""A group of ranks whose first runs the program, and calls on the others for each solve."""

import contextlib
import functools
import itertools
import signal
import weakref
from collections.abc import Callable
from typing import Any

from dinokit.data import DinokitError, InputError
from dinokit.data.support.signals import StopRequest
from dinokit.pde.generation.ranks import together, wait_for_all, world


class Handle:
    """Stands for an object of which each rank of a group keeps its own version."""

    def __init__(self, number: int) -> None:
        self.number = number


class Group:
    """`size` neighbouring ranks. The first ranks of all groups are the `leaders`."""

    def __init__(self, size: int) -> None:
        from mpi4py import MPI

        everyone = world()
        if everyone.size % size:
            raise InputError(
                f"`ranks_per_sample` is {size}, and the job has {everyone.size} ranks. Start it "
                f"with a multiple of {size}, as in `mpiexec -n {size}`."
            )
        self.comm = everyone.Split(everyone.rank // size)
        self.leaders = everyone.Split(MPI.UNDEFINED if self.comm.rank else 0)
        self._orders = self.comm.Dup()  # Never mixed up with the messages of a solve.
        self._objects: dict[int, Any] = {}
        self._numbers, self._dropped = itertools.count(), list[int]()
        self.is_led = False

    def lead[T](self, work: Callable[[], T]) -> T:
        """Call `work` on the first rank, and give all its result or its error. Collective."""
        if self.comm.rank > 0:
            result, error = self._follow()
            if error is not None:
                raise error
            return result
        self.is_led = True
        try:
            result = work()
        except BaseException as error:
            is_known = isinstance(error, DinokitError)
            self._send((None, None, error if is_known else DinokitError("The first rank failed.")))
            raise
        finally:
            self.is_led = False
        self._send((None, result, None))
        return result

    def require_leader(self) -> None:
        """Raise unless the other ranks are waiting for this one's calls."""
        if not self.is_led:
            raise InputError(
                "A problem with `ranks_per_sample` solves only within `generate` and `check`. "
                "Leave that setting out here."
            )

    def call(self, function: Callable[..., Any], *arguments: Any, first: Any = None) -> Any:
        """Run `function(comm, first, *arguments)` on each rank, and return the leader's result.

        Only the leader gets `first`: the others get None. A `Handle` among the arguments becomes
        its object.
        """
        return self._order(function, arguments, first, None)

    def make(self, function: Callable[..., Any], *arguments: Any, first: Any = None) -> Handle:
        """Do as `call` does, and let each rank keep its result for as long as the handle lives."""
        handle = Handle(next(self._numbers))
        weakref.finalize(handle, self._dropped.append, handle.number)
        self._order(function, arguments, first, handle.number)
        return handle

    def _order(
        self, function: Any, arguments: tuple[Any, ...], first: Any, kept: int | None
    ) -> Any:
        self.require_leader()
        dropped = [self._dropped.pop() for _ in range(len(self._dropped))]
        stop = StopRequest()
        try:
            with stop:  # A leader that left a solve would leave the others waiting in it.
                self._send(order := (function, arguments, kept, dropped))
                return self._carry_out(first, *order)
        finally:
            if stop.requested:
                signal.raise_signal(signal.SIGTERM)

    def _send(self, message: tuple[Any, ...]) -> None:
        wait_for_all(self._orders)
        self._orders.bcast(message)

    def _follow(self) -> tuple[Any, Any]:
        """Carry out orders until the leader is done. It also answers for errors and signals."""
        with StopRequest():
            while True:
                wait_for_all(self._orders)
                if (order := self._orders.bcast(None))[0] is None:
                    return order[1:]
                with contextlib.suppress(Exception):
                    self._carry_out(None, *order)

    def _carry_out(
        self, first: Any, function: Any, arguments: Any, kept: int | None, dropped: list[int]
    ) -> Any:
        for number in dropped:
            self._objects.pop(number, None)
        own = [self._objects[one.number] if isinstance(one, Handle) else one for one in arguments]
        result = together(self._orders, lambda: function(self.comm, first, *own))
        if kept is not None:
            self._objects[kept] = result
        return result


@functools.cache
def group_of(size: int) -> Group:
    """Return this rank's group, which all problems with so many ranks share. Collective."""
    return Group(size)
