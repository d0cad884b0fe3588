"""Saves a small model with quantised experts, as its publishers would, and compares what is loaded."""

import copy
import json
import re

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.gpu.formats import error_of
from tests.integration.models import experts_in, prompt, token_errors
from tests.integration.support import HIDDEN, choices_on, randn

TOKENS = 96  # of every call, so that each format needs few kernels
EXPERT_MATRIX = re.compile(r".*\.experts\.\d+\.\w+(?=\.weight$)")


def edit(folder, change=None, **config):
    """Lets `change` alter the saved tensors in place, and adds keys to the config."""
    if change:
        change(tensors := {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()})
        save_file(
            {n: t.contiguous() for n, t in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
        )
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))


def save_quantized(model, folder, quantize, **config):
    """Returns the model with the values of the codes, for its eager experts.

    `quantize` takes an expert's matrix and its name, and returns its tensors by their last names, and the
    values that they stand for.
    """
    quantized = {}

    def round_in_place(tensors):
        for match in filter(None, map(EXPERT_MATRIX.match, list(tensors))):
            quantized[match[0]], values = quantize(tensors[match.string], match[0])
            tensors[match.string] = values.bfloat16()

    def replace(tensors):
        for matrix, parts in quantized.items():
            del tensors[f"{matrix}.weight"]
            tensors.update({f"{matrix}.{name}": part.clone() for name, part in parts.items()})

    model.save_pretrained(folder)
    edit(folder, round_in_place)
    mapped = type(model).from_pretrained(folder, experts_implementation="eager")
    plain = copy.deepcopy(mapped)  # before the file changes under it
    edit(folder, replace, **config)
    return plain


def load_whole(folder, device, kind=AutoModelForCausalLM):
    """Every tensor of the checkpoint must have been used or known, and every parameter filled."""
    model, report = kind.from_pretrained(
        folder, experts_implementation="cute_moe", device_map=device, output_loading_info=True
    )
    assert not any(report.values()), report
    if device == "cpu":  # they are views of the file there, and not aligned as a GPU's copies are
        for parameter in model.parameters():
            parameter.data = parameter.data.clone()
    return model.requires_grad_(False)


def assert_same_experts(model, plain, tolerance):
    for ours, theirs in zip(experts_in(model), experts_in(plain), strict=True):
        x, (ids, weights) = randn("cpu", TOKENS, HIDDEN), choices_on("cpu", TOKENS)
        actual = ours(*(tensor.to(model.device) for tensor in (x, ids, weights.bfloat16())))
        exact = copy.deepcopy(theirs).double()(x.double(), ids, weights.bfloat16().double())
        assert error_of(actual.cpu(), exact.detach()) < tolerance


def logits_error(model, plain):
    ids = prompt("cpu", TOKENS // 2)
    with torch.no_grad():
        return token_errors(model(ids.to(model.device)).logits.cpu(), plain(ids).logits).median()


def bytes_of_experts(model):
    return sum(tensor.nbytes for module in experts_in(model) for tensor in module.parameters())
