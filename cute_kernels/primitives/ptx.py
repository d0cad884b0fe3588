"""A short way to write one line of PTX."""

import re
from typing import Any

from cutlass import cute

from cute_kernels.specs.base import flatten


def ptx(code: str, *inputs: Any, returns: tuple[type, ...] = ()) -> Any:
    """Emits `code`, in which `in0`, `in1`, ... are the inputs and `out0`, ... the results."""
    used = {int(number) for number in re.findall(r"\bin(\d+)\b", code)}
    assert used == set(range(len(used))), f"the DSL misnumbers the inputs after one that is not used: {code}"
    code = re.sub(r"\bin(\d+)\b", r"{$r\1}", code)
    code = re.sub(r"\bout(\d+)\b", r"{$w\1}", code)
    return cute.arch.inline_ptx(code, write_only_types=list(returns), read_only_args=list(inputs))


def keep_parameters(params: tuple[Any, ...], *tensor_maps: Any) -> None:
    """Makes every parameter count as used. Each kernel starts so, since the DSL drops those that are not."""
    for value in [*(tensor_map.get_ptr().toint() for tensor_map in tensor_maps), *flatten(params)]:
        ptx("/* parameter in0 */", value)
