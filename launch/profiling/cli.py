"""What the three commands share: the options that name a model, progress bars and error reports."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, TaskID, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bars
from rich.table import Table

from cute_kernels.specs.matmul import ACTIVATIONS
from launch.formats import FORMATS
from launch.profiling.models import DEFAULT_PRESET, PRESETS, Model, resolve
from launch.profiling.profiler import Progress, check_buckets


def _option(kind: Any, text: str) -> Any:
    return Annotated[kind | None, typer.Option(help=text, rich_help_panel="Model", show_default=False)]


_MODEL_HELP = f"A config.json, its folder, or a preset: {', '.join(PRESETS)}. By default {DEFAULT_PRESET}."
_MODEL_OPTIONS = {
    "model": Annotated[str | None, typer.Argument(help=_MODEL_HELP, show_default=False)],
    "experts": _option(int, "Experts, over all ranks."),
    "top_k": _option(int, "Experts for each token."),
    "hidden": _option(int, "Hidden size."),
    "intermediate": _option(int, "An expert's intermediate size, over all ranks."),
    "activation": _option(str, f"One of {', '.join(ACTIVATIONS)}."),
    "gated": _option(bool, "Whether w13 holds gate and up rows."),
    "bias": _option(bool, "Whether the experts have biases."),
    "tp": _option(int, "Tensor-parallel ranks. It divides the intermediate size."),
    "ep": _option(int, "Expert-parallel ranks. It divides the experts."),
    "dtype": _option(str, "bf16 or fp16. By default the config's, or else bf16."),
    "quant": _option(str, f"The weights' format: {', '.join(FORMATS)} or none. By default the config's."),
    "input_quant": _option(
        str,
        "none, for 16-bit activations with 8-bit weights; fp8, for mxfp4. By default the config's, or auto.",
    ),
    "group_size": _option(int, "INT4 weights that share a scale: 32, 64 or by default 128, or -1 for a row."),
    "zero_points": _option(bool, "Whether INT4 groups have zero points."),
    "static": _option(bool, "Whether FP8 activations have static scales."),
    "ue8m0": _option(bool, "Whether block scales are stored as exponents."),
    "smooth": _option(bool, "Whether h has a smoothing vector."),
    "block": _option(bool, "Whether calls also run the router's linear layer and the shared expert."),
    "shared_intermediate": _option(
        int, "With --block, the shared expert's intermediate size over all ranks."
    ),
}

_ALLREDUCE_HELP = "Under torchrun: the allreduce at the model's hidden size, in place of the layer."
Allreduce = Annotated[bool, typer.Option("--allreduce", help=_ALLREDUCE_HELP)]

_PROGRESS_LINES = 20  # of one phase, at most

errors = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)


def with_model_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces a command's first parameter, a `Model`, with the options that describe one."""

    def wrapper(**arguments: Any) -> None:
        given = {name: value for name in _MODEL_OPTIONS if (value := arguments.pop(name)) is not None}
        command(resolve(given.pop("model", None), **given), **arguments)

    kind, (_, *own) = Parameter.POSITIONAL_OR_KEYWORD, signature(command).parameters.values()
    shared = [Parameter(name, kind, default=None, annotation=hint) for name, hint in _MODEL_OPTIONS.items()]
    wrapper.__signature__ = Signature(shared + own)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in shared + own}
    wrapper.__doc__ = command.__doc__
    return wrapper


def parse_counts(option: str, text: str) -> list[int]:
    try:
        return check_buckets(int(word) for word in text.replace(",", " ").split())
    except ValueError as error:
        raise ValueError(f"{option} {text!r} must be token counts such as 1,8,96: {error}") from None


def describe(model: Model) -> str:
    shape = model.shape
    held = f" ({shape.local_experts} here)" if model.ep > 1 else ""
    sizes = f"top-{shape.top_k}, H {shape.hidden}, I {shape.intermediate}"
    shared = f", a shared expert with I {model.shared_intermediate}" if model.shared_model else ""
    return f"{shape.experts} experts{held}, {sizes}{shared}, {shape.activation}, {shape.dtype}"


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints a table with numbers to the right, and None as a dash. Lines are never cut to fit."""
    table, rows = Table(box=box.SIMPLE_HEAD, pad_edge=False), list(rows)
    for heading, first in zip(headings, rows[0], strict=True):
        table.add_column(heading, justify="left" if isinstance(first, str) else "right", no_wrap=True)
    for row in rows:
        table.add_row(*(_cell(value) for value in row))
    Console(width=200, markup=False, highlight=False).print(table)


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.{0 if value >= 1000 else 1 if value >= 10 else 2}f}"
    return "-" if value is None else str(value)


def _print_progress(phase: str, done: int, total: int) -> None:
    if done * _PROGRESS_LINES // total > (done - 1) * _PROGRESS_LINES // total:
        errors.print(f"{phase} {done}/{total}")


@contextmanager
def progress_bars(shown: bool = True) -> Iterator[Progress]:
    """Yields the function that reports progress: as bars on a terminal, and as lines in a log."""
    if shown and not errors.is_interactive:
        yield _print_progress
        return
    columns = [TextColumn("{task.description:10}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()]
    tasks: dict[str, TaskID] = {}
    with Bars(*columns, console=errors, disable=not shown) as bars:

        def report(phase: str, done: int, total: int) -> None:
            if phase not in tasks:
                tasks[phase] = bars.add_task(phase)
            bars.update(tasks[phase], completed=done, total=total)

        yield report


def run(command: Callable[..., None], name: str) -> None:
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(command)
    warnings.showwarning = lambda message, *_, **__: errors.print(f"warning: {message}")
    try:
        app(prog_name=f"python -m launch.{name}")
    except (ValueError, RuntimeError, OSError) as error:
        errors.print(f"error: {error}")
        raise SystemExit(1) from None
