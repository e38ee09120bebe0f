"""Stopping a long job at a safe point when a scheduler or the user asks."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


class _Abandon(BaseException):
    """Not an `Exception`, so that a handler in the user's model does not swallow it."""


class StopRequest:
    """Turns SIGTERM and Ctrl-C into the flag `requested`, inside its `with` block."""

    def __init__(self) -> None:
        self.requested = False
        self._abandonable = False
        self._previous: dict[signal.Signals, Any] = {}

    def __enter__(self) -> StopRequest:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @contextlib.contextmanager
    def abandonable(self) -> Iterator[None]:
        """Mark work that a signal may cut short, since nothing is lost with it."""
        try:
            self._abandonable = True
            yield
        except _Abandon:
            pass
        finally:
            self._abandonable = False

    def _handle(self, *_: object) -> None:
        self.requested = True
        if self._abandonable:
            self._abandonable = False
            raise _Abandon
