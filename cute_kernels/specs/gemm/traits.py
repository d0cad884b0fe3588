"""What distinguishes the mainloops, and the two orientations of a tile."""

from typing import NamedTuple

from cute_kernels.specs.tile import MMA_ROWS, TOKEN_STEP


class Mainloop(NamedTuple):
    in_tensor_memory: bool = False  # one more warp issues the MMAs, and the consumers fetch their results
    imprecise_fp8: bool = False  # its FP8 accumulators keep about 14 bits, and so need promotion to fp32
    converts_weights: bool = False  # weights can pass through registers, where their type can change
    lacks_int8_on: tuple[str, ...] = ()


class Orientation(NamedTuple):
    tokens_are_m: bool  # of the MMA, and channels are its N; otherwise it is the reverse
    token_step: int  # an expert's rows are split into tiles at multiples of this


MAINLOOPS = {
    "wgmma": Mainloop(imprecise_fp8=True, converts_weights=True),
    "mma": Mainloop(converts_weights=True),
    "tcgen05": Mainloop(in_tensor_memory=True, lacks_int8_on=("sm_103a",)),
}
# The supported architectures, each with its mainloops. The first is the default.
ARCHITECTURES = {
    "sm_90a": ("wgmma", "mma"),
    "sm_100a": ("mma", "tcgen05"),
    "sm_103a": ("mma", "tcgen05"),
}
CHANNELWISE = Orientation(tokens_are_m=False, token_step=TOKEN_STEP)
TOKENWISE = Orientation(tokens_are_m=True, token_step=MMA_ROWS)
