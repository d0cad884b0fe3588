"""Checks and times tactics in another process, so that one that faults or hangs costs only itself."""

import statistics
from collections.abc import Iterable, Sequence
from typing import Any

from launch.problem.tactic import Tactic
from launch.profiling import contention
from launch.profiling.models import Model
from launch.runtime.worker import Worker, WorkerError

_SETUP_TIMEOUT = 300.0
TRIAL_TIMEOUT = 30.0
TRIALS = "launch.profiling.trials"


class Referee:
    """Judges tactics at one token count. A failure to set the trials up is no tactic's fault, and raises."""

    def __init__(self, worker: Worker, device: int, model: Model, tokens: int) -> None:
        self._worker, self._device, self._case = worker, device, (model, tokens)
        self.tokens = tokens
        self._passed: set[Tactic] = set()
        self._samples: list[list[float]] = []
        self.rejected: dict[Tactic, str] = {}
        self.demand = self._set_up()

    def ceilings(self) -> Any:
        return self._worker.call(f"{TRIALS}:ceilings", self._case[0], timeout=_SETUP_TIMEOUT)

    def disturbance(self) -> str | None:
        """Returns the sign that another program has been using the GPU, or None."""
        share = self._worker.call(f"{TRIALS}:bandwidth_share", timeout=_SETUP_TIMEOUT)
        return contention.disturbance(share, self._samples)

    def admits(self, tactic: Tactic) -> bool:
        """Returns whether the tactic runs, and agrees with the reference."""
        if tactic not in self._passed and tactic not in self.rejected:
            right, fault = self._try("is_right", tactic)
            if right:
                self._passed.add(tactic)
            else:
                self.rejected[tactic] = fault or "its result differs from the reference"
        return tactic not in self.rejected

    def race(self, tactics: Iterable[Tactic], seconds: float, both_sums: bool = False) -> dict[Tactic, float]:
        """Returns the µs per call of each tactic that is admitted and survives."""
        admitted = [tactic for tactic in dict.fromkeys(tactics) if self.admits(tactic)]
        return self._race(admitted, seconds, both_sums) if admitted else {}

    def _race(self, tactics: Sequence[Tactic], seconds: float, both_sums: bool) -> dict[Tactic, float]:
        times, fault = self._try("race", tactics, seconds, both_sums)
        if not fault:
            self._samples += times
            return dict(zip(tactics, map(statistics.median, times), strict=True))
        if len(tactics) == 1:
            self.rejected[tactics[0]] = fault
            return {}
        share = seconds / len(tactics)
        return {
            tactic: us for alone in tactics for tactic, us in self._race([alone], share, both_sums).items()
        }

    def _set_up(self) -> Any:
        self._worker.call(f"{TRIALS}:use_device", self._device, timeout=_SETUP_TIMEOUT)
        return self._worker.call(f"{TRIALS}:prepare", *self._case, timeout=_SETUP_TIMEOUT)

    def _try(self, trial: str, *arguments: object) -> tuple[Any, str]:
        try:
            return self._worker.call(f"{TRIALS}:{trial}", *self._case, *arguments, timeout=TRIAL_TIMEOUT), ""
        except WorkerError as error:
            fault = error.cause
        self._set_up()
        return None, fault
