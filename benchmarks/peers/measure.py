"""`python -m benchmarks.peers.measure`: times and checks the contenders, into a file of JSON lines."""

import functools
import itertools
import json
import multiprocessing
import multiprocessing.connection
import statistics
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import torch
import triton
import typer

from benchmarks.peers import contenders, timing, workload
from benchmarks.peers.workload import FORMATS
from launch.arguments.checks import expect_choice
from launch.profiling.cli import parse_counts

_TIMEOUT = 600  # seconds for a process
_LONG = 4096  # tokens from which the GPU is at its power cap
_SHORT_WINDOW = 0.04
_SHAPES = list(dict.fromkeys(shape for form in FORMATS.values() for shape in form.shapes))


def _run_forked(tasks: Sequence[Callable[[], None]], jobs: int) -> bool:
    """Runs each task in a process, so that a crash or a hang ends only it. Returns whether all succeeded."""
    waiting, running, good = list(tasks), dict[Any, float](), True
    while waiting or running:
        while waiting and len(running) < jobs:
            process = multiprocessing.get_context("fork").Process(target=waiting.pop(0))
            process.start()
            running[process] = time.monotonic() + _TIMEOUT
        multiprocessing.connection.wait([process.sentinel for process in running], 1)
        for process, deadline in list(running.items()):
            if time.monotonic() > deadline:
                process.kill()
            if not process.is_alive():
                del running[process]
                good &= process.exitcode == 0
    return good


def _save(out: Path, row: dict[str, Any]) -> None:
    print(*row.values(), flush=True)
    with out.open("a") as file:
        print(json.dumps(row), file=file)


def _warm(form: str, shape: str, name: str, counts: list[int], skewed: bool) -> None:
    """Fills the JIT caches on disk. A failure here shows again when the case is timed."""
    sizes = FORMATS[form].shapes[shape]
    prepare, weights = contenders.load(form, name), workload.make_weights(sizes, form)
    for tokens in counts:
        for batch in workload.make_batches(sizes, tokens, skewed):
            prepare(batch, weights)()
        torch.cuda.empty_cache()  # the other processes need the memory


def _describe(out: Path, form: str) -> None:
    setting = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "triton": triton.__version__}
    _save(out, {"format": form, **setting, **timing.ceilings(FORMATS[form].multiplies_fp8)._asdict()})


def _time(
    out: Path, form: str, shape: str, names: list[str], counts: list[int], skewed: bool, window: float
) -> None:
    sizes = FORMATS[form].shapes[shape]
    weights = workload.make_weights(sizes, form)
    for tokens in counts:
        batches, captured = workload.make_batches(sizes, tokens, skewed), {}
        torch.cuda.empty_cache()  # the last graphs' pools
        case = {"format": form, "shape": shape, "tokens": tokens, "skewed": skewed}
        for name in names:
            try:
                captured[name] = timing.capture([contenders.load(form, name)(b, weights) for b in batches])
            except Exception:
                _save(out, case | {"contender": name, "failure": traceback.format_exc()})
        times = timing.alternate(list(captured.values()), window if tokens >= _LONG else _SHORT_WINDOW)
        expected = workload.reference(batches[-1], weights)
        case |= workload.demand(batches, weights)._asdict()
        for (name, (_, _, outputs)), windows in zip(captured.items(), times, strict=True):
            error = float((outputs[-1].float() - expected).norm() / expected.norm())
            result = {"contender": name, "us": statistics.mean(windows), "windows": windows, "error": error}
            if not (error < FORMATS[form].tolerance and torch.stack(outputs).isfinite().all()):
                result["failure"] = "wrong result"
            _save(out, case | result)


def main(
    out: Path,
    formats: str = ",".join(contenders.CONTENDERS),
    shapes: Annotated[str, typer.Option(help="Each is timed in the formats that have it.")] = ",".join(
        _SHAPES
    ),
    tokens: str = ",".join(map(str, workload.TOKENS)),
    without: Annotated[str, typer.Option(help="Contenders to leave out, as vllm/default,deepgemm.")] = "",
    skewed: Annotated[bool, typer.Option(help="Load the experts as trained models do.")] = False,
    window: Annotated[float, typer.Option(help=f"Seconds of a turn, from {_LONG} tokens.")] = 1.0,
    jobs: Annotated[int, typer.Option(help="Processes that compile beforehand; 0 for none.")] = 8,
) -> None:
    counts, left_out = parse_counts("--tokens", tokens), set(filter(None, without.split(",")))
    for name in left_out:
        expect_choice("--without", name, sorted(set().union(*contenders.CONTENDERS.values())))
    layers = []
    for form, shape in itertools.product(formats.split(","), shapes.split(",")):
        expect_choice("--formats", form, contenders.CONTENDERS)
        expect_choice("--shapes", shape, _SHAPES)
        if sizes := FORMATS[form].shapes.get(shape):
            names = [name for name in contenders.CONTENDERS[form] if contenders.serves(name, sizes)]
            layers.append((form, shape, [name for name in names if name not in left_out]))
    if not layers:
        raise typer.BadParameter(f"none of the formats {formats} has any of the shapes {shapes}")
    out.touch(exist_ok=False)

    # This process must never touch CUDA: it forks the workers.
    warm = [functools.partial(_warm, f, s, name, counts, skewed) for f, s, names in layers for name in names]
    _run_forked(warm[::-1] if jobs else [], jobs)  # the slowest to compile are listed last
    tasks = [functools.partial(_describe, out, form) for form in dict.fromkeys(form for form, _, _ in layers)]
    tasks += [functools.partial(_time, out, *layer, counts, skewed, window) for layer in layers]
    if not _run_forked(tasks, 1) or '"failure"' in out.read_text():
        raise SystemExit("Some cases failed.")


if __name__ == "__main__":
    typer.run(main)
