"""Stands in for the GPU in the profiler's worker. FAULTS says which tiles misbehave, and how."""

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
    tiles = {gemm: getattr(tactic, gemm) for gemm in BEST}
    return [
        faults.get(name) for gemm, t in tiles.items() for name in [f"{gemm} {t.tokens}", t.mainloop, "all"]
    ]


def use_device(index):
    pass


def ceilings(model):
    return "ceilings"


def bandwidth_share():
    return float(os.environ.get("BANDWIDTH_SHARE", "0.95"))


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


def _cost(tile, best):
    return abs(tile.tokens - best - 1) - 1 - 40 * (tile.mainloop == "tcgen05")


def race(model, tokens, tactics, seconds, both_sums):
    if any("fails when timed" in _faults(tactic) for tactic in tactics):
        raise RuntimeError("a launch failure")
    medians = [
        float(os.environ["DECODE_US"])
        if t.decode
        else 100.0 + sum(_cost(getattr(t, gemm), best) for gemm, best in BEST.items())
        for t in tactics
    ]
    return [[us, us, us * float(os.environ.get("SLOWEST_ROUND", "1.05"))] for us in medians]
