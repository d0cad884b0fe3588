"""Stands in for the GPU in the profiler's worker. FAULTS says which tile widths misbehave, and how."""

import json
import os
import signal
import time
from types import SimpleNamespace

BEST = {"gemm1": 48, "gemm2": 32}


class Demand(SimpleNamespace):
    def floor_us(self, ceilings):
        return 50.0


def _faults(tactic):
    faults = json.loads(os.environ["FAULTS"])
    return [faults.get(f"{gemm} {getattr(tactic, gemm).tokens}", faults.get("all")) for gemm in BEST]


def use_device(index):
    pass


def ceilings(model):
    return "ceilings"


def prepare(model, tokens):
    return Demand(bytes=2e8, flops=3e9)


def is_right(model, tokens, tactic):
    faults = _faults(tactic)
    if "raises" in faults:
        raise RuntimeError("an illegal address")
    if "crashes" in faults:
        os.kill(os.getpid(), signal.SIGKILL)
    if "hangs" in faults:
        time.sleep(60)
    return "wrong" not in faults


def race(model, tokens, tactics, seconds):
    if any("fails when timed" in _faults(tactic) for tactic in tactics):
        raise RuntimeError("a launch failure")
    return [
        float(os.environ["DECODE_US"])
        if t.decode
        else 100.0 + sum(abs(getattr(t, gemm).tokens - best - 1) - 1 for gemm, best in BEST.items())
        for t in tactics
    ]
