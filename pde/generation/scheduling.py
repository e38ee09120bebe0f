"""Sharing samples out among ranks as they become free."""

import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from dinokit.data.model import SolveError
from dinokit.data.store.shards import ShardWriter
from dinokit.data.support.errors import DinokitError, StoppedError
from dinokit.data.support.signals import StopRequest
from dinokit.pde.generation.ranks import Counters, together
from dinokit.pde.generation.sampling import Sampler

_SECONDS_PER_CLAIM = 0.25  # Keeps the traffic to rank 0 low when samples are quick.
_FAILURES_TO_JUDGE_BY = 10


def solve_samples(
    sampler: Sampler,
    folder: Path,
    indices: Sequence[int],
    *,
    solved_before: int,
    failed_before: Collection[int],
    comm: Any,
    report: Callable[[int], None],
) -> None:
    """Solve `indices` and write them as shards. Collective.

    Each rank claims its next samples from a shared counter, so none waits and none only
    dispatches. `report` gets the number that all ranks have finished. On a signal, an error or
    too many failures, every rank saves what it has before this raises.
    """
    counters, limit = Counters(comm, 4), sampler.settings.max_failures
    reasons: list[str] = []

    def tally(claim: int = 0, done: int = 0, failed: int = 0, halt: int = 0) -> tuple[int, bool]:
        """Return the first place not claimed before, and whether to go on."""
        first, done_before, failures, halts = counters.add(claim, done, failed, halt)
        report(done_before + done)
        failures += failed
        tolerated = max(_FAILURES_TO_JUDGE_BY - 1, limit * (solved_before + done_before + done))
        return first, not halts and failures <= tolerated

    def attempt(index: int, writer: ShardWriter) -> bool:
        """Return whether the sample failed."""
        sample = None
        try:
            with stop.abandonable():
                sample = sampler(index)
        except SolveError as error:
            reasons.append(f"Sample {index}: {error}")
            if index not in failed_before:
                writer.add_failure(index, str(error), sampler.parameter(index))
            return True
        if sample is not None:
            writer.add(index, sample)
        return False

    def work() -> None:
        claim, done, failed = 1, 0, 0
        try:
            with ShardWriter(folder, sampler.header.fingerprint) as writer:
                while not stop.requested:
                    first, go_on = tally(claim, done, failed)
                    if not go_on or first >= len(indices):
                        return
                    start, claimed = time.monotonic(), indices[first : first + claim]
                    failed = sum(attempt(index, writer) for index in claimed if not stop.requested)
                    done = len(claimed)
                    by_time = _SECONDS_PER_CLAIM * done / max(time.monotonic() - start, 1e-6)
                    fair_share = (len(indices) - first) / (4 * comm.size)
                    claim = 1 if failed else max(1, int(min(by_time, fair_share, 2 * claim)))
                tally(halt=1)
        except BaseException:
            tally(halt=1)
            raise

    def report_while_waiting() -> None:
        if comm.rank == 0:
            tally()

    with StopRequest() as stop:
        try:
            together(comm, work, meanwhile=report_while_waiting, patience=3.0)
            _, done, failed, halted = counters.add(0, 0, 0, 0)
        finally:
            counters.free()
    reasons = [reason for own in comm.allgather(reasons[:1]) for reason in own]
    if halted:
        raise StoppedError(
            f"Stopped by a signal. Finished samples are saved in {folder}: run the same command "
            "again to go on."
        )
    report(done)
    if done < len(indices) or failed > limit * (solved_before + done):
        raise DinokitError(
            f"{failed} of {solved_before + done} samples failed, more than the {limit:.0%} that "
            f"`max_failures` allows. The others are saved. {reasons[0]}"
        )
