"""Times one rank's packing and summing for an all-to-all, beside the copy rate. Nothing is sent."""

import functools
import math

import torch

from launch import Experts
from launch.arguments.names import Tensors
from launch.ops import flow
from launch.problem.all_to_all import OWNERS, Capacity, PackOptions, SumOptions, check_pack, check_replies
from launch.problem.layer import Constraints, LayerOptions
from launch.profiling.models import Model
from launch.profiling.timer import Call, measure_copy_tbps, race

EXPERTS, TOP_K = 256, 8
COLD_BYTES = 2**29
LAYERS = [(7168, None, 8), (7168, "fp8_block", 8), (7168, "fp8_channel", 8), (7168, "fp8_block", 32)]
LAYERS += [(7168, "fp8_block", 2), (2048, None, 8)]  # H, the weights' format, and ranks
TOKENS = [512, 2048, 8192]


def packing(model: Model, tokens: int, exact: bool, device: str) -> tuple[Tensors, Call]:
    """Returns the results of packing some new tokens, and a call that writes them again."""
    experts = make_experts(model, device)
    weights, ids = torch.rand(tokens, EXPERTS, device=device).topk(TOP_K)
    tensors = {
        **experts._tensors,
        "x": torch.randn(tokens, model.hidden, dtype=torch.bfloat16, device=device),
        "topk_ids": ids.int(),
        "topk_weights": weights,
        OWNERS: torch.arange(EXPERTS, dtype=torch.int32, device=device) // len(experts.w2),
    }
    layer = LayerOptions(experts._options, None, None, None, None, Constraints())
    call = functools.partial(
        flow.execute, check_pack, tensors, PackOptions(layer, Capacity(model.ep, tokens, exact))
    )
    return call(), call


def summing(packed: Tensors) -> Call:
    x, row_of_slot = packed["x"], packed["row_of_slot"]
    replies = x.new_empty(len(packed["messages"]), x.shape[1]).normal_()
    tensors = {"replies": replies, "row_of_slot": row_of_slot, "out": torch.empty_like(x)}
    call = functools.partial(flow.execute, check_replies, tensors, SumOptions(None))
    call()
    return call


@functools.lru_cache(maxsize=1)
def make_experts(model: Model, device: str) -> Experts:
    return model.make_experts(device)


def make_model(hidden: int, quant: str | None, world: int) -> Model:
    return Model(EXPERTS, TOP_K, hidden, intermediate=128, ep=world, quant=quant)


def copying(size: int) -> list[Call]:
    """Returns calls of a PyTorch kernel that each move so many bytes."""
    pairs = torch.randn(max(2, math.ceil(COLD_BYTES / size)), 2, size // 512 * 64, device="cuda")
    return [functools.partial(torch.neg, source, out=target) for source, target in pairs]


def compare(model: Model, tokens: int, exact: bool, copy_tbps: float) -> str:
    """Returns the cells of both steps. Their tensors take turns, so that none stays in L2."""
    cases = [packing(model, tokens, exact, "cuda")]
    first = cases[0][0]
    messages, x_bytes = int((first["row_of_slot"] >= 0).sum()), first["x"].nbytes
    pack_bytes, sum_bytes = (
        x_bytes + messages * first["messages"].shape[1],
        x_bytes + messages * 2 * model.hidden,
    )
    cases += [packing(model, tokens, exact, "cuda") for _ in range(max(3, COLD_BYTES // pack_bytes))]
    cells = []
    for calls, size in [
        ([call for _, call in cases], pack_bytes),
        ([summing(p) for p, _ in cases], sum_bytes),
    ]:
        us, copy_us = race([calls, copying(size)], 0.03)
        cells += [f"{us:.1f}", f"{size / us / 1e6 / copy_tbps:.0%}", f"{copy_us / us:.0%}"]
    return " | ".join(cells)


def main() -> None:
    copy_tbps = measure_copy_tbps()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, copy at {copy_tbps:.2f} TB/s")
    print("Packing with exact sizes includes its tally, which is a launch of its own.")
    rates = "of the copy rate | of a copy as large"
    print(
        f"| H | x | ranks | tokens | sizes | packing µs | {rates} | summing µs | {rates} |\n"
        + "|---" * 11
        + "|"
    )
    for hidden, quant, world in LAYERS:
        for tokens in TOKENS:
            for mode in ["fixed", "exact"]:
                cells = compare(make_model(hidden, quant, world), tokens, mode == "exact", copy_tbps)
                print(f"| {hidden} | {quant or 'bf16'} | {world} | {tokens} | {mode} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
