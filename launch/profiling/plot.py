"""Draws time over floor against tokens."""

import importlib.util
from pathlib import Path

from cute_kernels.specs.base import ceil_div

Curves = dict[str, dict[int, float]]  # for each contender: time over floor, by token count


def expect_drawable(path: Path) -> None:
    """Raises if the plot could not be saved, so that no measurement is made in vain."""
    if importlib.util.find_spec("matplotlib") is None:
        raise RuntimeError("a plot needs matplotlib: install cute-moe[plot]")
    if path.suffix.lower() not in (".svg", ".png", ".pdf"):
        raise ValueError(f"the plot's file {path} must end in .svg, .png or .pdf")
    if not path.parent.is_dir():
        raise ValueError(f"the plot's folder {path.parent} does not exist")


def draw(panels: dict[str, Curves], path: Path, title: str, columns: int = 1) -> None:
    """Saves the panels as one picture, in which a contender keeps its colour."""
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter, LogLocator

    names = list(dict.fromkeys(name for curves in panels.values() for name in curves))
    rows, lines = ceil_div(len(panels), columns), {}
    figure = Figure(figsize=(2.4 + 4 * columns, 1.6 + 2.4 * rows), layout="constrained")
    for place, (heading, curves) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(rows, columns, place, xscale="log", yscale="log")
        for name, curve in curves.items():
            rank = names.index(name)
            style = {"color": f"C{rank}", "marker": "osD^vP"[rank % 6], "markersize": 4, "zorder": 9 - rank}
            (lines[name],) = axes.plot(*zip(*sorted(curve.items()), strict=True), **style)  # type: ignore[arg-type]
        axes.axhline(1, color="black", linewidth=0.8)
        counts = sorted({tokens for curve in curves.values() for tokens in curve})
        axes.set_xticks(counts, [str(tokens) for tokens in counts])
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 1.2, 1.5, 2, 3, 4, 6, 8)))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.minorticks_off()
        axes.grid(alpha=0.3)
        axes.set_title(heading, fontsize="medium")
        axes.set(xlabel="tokens", ylabel="time / floor")
    figure.suptitle(title)
    figure.legend([lines[name] for name in names], names, loc="outside lower center", ncols=3, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
