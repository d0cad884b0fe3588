"""The tile of a grouped GEMM, and the limits that hold for every format."""

from dataclasses import dataclass

from cute_kernels.specs.base import WARPGROUP

SCHEDULES = ("single", "cooperative", "pingpong", "tokenwise")
MMA_ROWS = 64  # the M of one WGMMA: 16 for each warp
TOKEN_STEP = 16  # a tile's width is a multiple of this
_MAX_TOKENS = 256  # the largest N of a WGMMA
_MAX_STAGE_BYTES = 80 * 1024  # so that two stages fit beside any epilogue
# Of a thread, by the blocks on an SM and the warpgroups on a tile.
_MAX_ACCUMULATORS = {(1, 1): 160, (1, 2): 160, (2, 1): 64, (2, 2): 32}


@dataclass(frozen=True, kw_only=True)
class Tile:
    """How one grouped GEMM is cut into work for thread blocks.

    Args:
        tokens: The most tokens in a tile. A tile with fewer does less arithmetic.
        channels: Weight rows in a tile. Gate and up rows both count.
        depth: 16-bit words of each weight row in one pipeline stage. A word holds two 8-bit weights,
            or four 4-bit ones, which alone can have a depth of 32.
        schedule: "single": one warpgroup multiplies. "cooperative": two share each tile's
            channels. "pingpong": two take tiles in turn, so one's epilogue overlaps the
            other's MMAs. "tokenwise": two share each tile's tokens, in steps of 64.
        blocks_per_sm: Resident blocks. They divide the SM's shared memory between them. Two may be
            "single", or for 4-bit weights "cooperative".
        mainloop: The matrix instructions. "wgmma" needs Hopper and "tcgen05" Blackwell, and "mma" runs
            on both. "auto" is "wgmma" on Hopper, and "mma" on Blackwell.
    """

    tokens: int
    channels: int
    depth: int = 64
    schedule: str = "single"
    blocks_per_sm: int = 1
    mainloop: str = "auto"

    def __post_init__(self) -> None:
        allowed = {
            "mainloop": ("auto", "wgmma", "mma", "tcgen05"),
            "schedule": SCHEDULES,
            "tokens": tuple(range(TOKEN_STEP, _MAX_TOKENS + 1, TOKEN_STEP)),
            "channels": (128, 256) if self.schedule == "cooperative" else (64, 128),
            "depth": (32, 64, 128),
            "blocks_per_sm": (1, 2) if self.schedule in SCHEDULES[:2] else (1,),
        }
        if self.schedule == "tokenwise":
            allowed |= {"tokens": (2 * MMA_ROWS,), "channels": (256,)}
        if self.mainloop == "tcgen05":
            allowed |= {
                "schedule": SCHEDULES[:2],
                "channels": (128 * self.warpgroups_per_tile,),
                "blocks_per_sm": (1,),
            }
        for name, values in allowed.items():
            value = getattr(self, name)
            if type(value) is not type(values[0]) or value not in values:
                raise ValueError(f"Tile: {name}={value!r} must be one of {values}")
        accumulators = self.tokens * self.channels // (WARPGROUP * self.warpgroups_per_tile)
        room = _MAX_ACCUMULATORS[self.blocks_per_sm, self.warpgroups_per_tile]
        if accumulators > room:
            raise ValueError(f"Tile {self} needs {accumulators} accumulators a thread; {room} fit")
        stage = 2 * self.depth * (self.tokens + self.channels)
        room = _MAX_STAGE_BYTES // self.blocks_per_sm
        if stage > room:
            raise ValueError(f"Tile {self} needs {stage} bytes of shared memory a stage; {room} fit")

    @property
    def warpgroups_per_tile(self) -> int:
        """Returns how many warpgroups divide one tile between them."""
        return 2 if self.schedule in ("cooperative", "tokenwise") else 1

    def __str__(self) -> str:
        blocks = " x2" if self.blocks_per_sm > 1 else ""
        mainloop = "" if self.mainloop == "auto" else f" {self.mainloop}"
        return f"{self.tokens}x{self.channels}x{self.depth} {self.schedule}{blocks}{mainloop}"
