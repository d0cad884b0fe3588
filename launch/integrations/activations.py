"""Finds which of our activations a host's function is, by evaluating both. Its name would not tell."""

import itertools
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from cute_kernels.specs.matmul import ACTIVATIONS
from launch.problem.weights import DEFAULT_LIMITS, LAYOUTS, ExpertOptions
from launch.reference.layer import activate

_TOLERANCE = 1e-5  # the two GELUs differ by 5e-4


def _probe(columns: int) -> Tensor:
    """Returns inputs of both signs, from 0.01 to the end of fp16's range, so that any clamp shows."""
    size, generator = (2, max(1, 2**14 // columns), columns), torch.Generator().manual_seed(0)
    signs, powers = torch.rand(size, generator=generator, dtype=torch.float64, device="cpu")
    return (signs - 0.5).sign() * 10 ** (6.8 * powers - 2)


def _exists(options: ExpertOptions) -> bool:
    try:
        options.check()
    except ValueError:
        return False
    return True


def identify(
    function: Callable[[Tensor], Tensor],
    columns: int,
    device: torch.device,
    gated: bool,
    limits: Iterable[float],
) -> ExpertOptions | None:
    """Returns the options under which our activation is the same as `function`, or None.

    `function` takes rows of GEMM1's `columns` outputs to h, and `limits` are the clamps that it may have.
    """
    probe = _probe(columns)
    wanted = function(probe.to(device, copy=True)).to(probe)
    forms = itertools.product([None, *limits], LAYOUTS) if gated else [(None, LAYOUTS[0])]
    for (limit, layout), name in itertools.product(forms, ACTIVATIONS):
        options = ExpertOptions(name, gated, layout, limit or DEFAULT_LIMITS.get(name))
        if _exists(options):
            ours = activate(probe, options)
            if ours.shape == wanted.shape and torch.allclose(ours, wanted, _TOLERANCE, _TOLERANCE):
                return options
    return None
