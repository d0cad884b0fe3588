"""The config reader, against the MoE block of every model in the installed transformers."""

import dataclasses
import importlib
import inspect
import json
import re
import warnings
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

from launch import reference
from launch.profiling.models import resolve

EXPERTS, HIDDEN, INTERMEDIATE = 16, 64, 48
MODELS = Path(transformers.__file__).with_name("models")
OLDER_STYLE = ["dbrx", "jetmoe", "llama4"]
FOLDERS = OLDER_STYLE + sorted(
    path.parent.name
    for path in MODELS.glob("*/modeling_*.py")
    if b"@use_experts_implementation" in path.read_bytes()
)
# No value is a default, and each key is set only where the model's config has it.
SETTINGS = {
    "n_routed_experts|num_local_experts|(moe_)?num_experts": EXPERTS,
    "num_experts_per_tok(en)?|top_k_experts|moe_k|moe_top_?k": 3,
    "hidden_size|d_model": HIDDEN,
    "(moe_)?intermediate_size|(expert_)?ffn_hidden_size": INTERMEDIATE,
    r"\w*rout\w+_scal\w+": 1.75,
    "n_group|num_expert_group": 4,
    "topk_group": 2,
    "swiglu_limit": 0.75,
    "zero_expert_num": 0,
    "n_shared_experts": 1,
}
SWITCHES = {
    "norm_topk_prob|moe_renormalize|use_expert_bias": (False, True),
    "topk_method": ("group_limited_greedy", "greedy"),
    "expert_selection_fn": ("softmax", "sigmoid"),
    "moe_normalize_expert_weights": (None, 1.0),
}
# The reader may say that it cannot follow these. It must follow all others that it knows.
DIFFERENT = {
    "diffusion_gemma", "ergo", "gemma4", "inkling", "inkling2", "inkling2_loop", "kolibri1", "kolibri1_1",
    "muse_spark", "phimoe", "zaya",
}  # fmt: skip


def classes_of(folder, kind):
    module = importlib.import_module(f"transformers.models.{folder}.{kind}_{folder}")
    own = (c for c in vars(module).values() if inspect.isclass(c) and c.__module__ == module.__name__)
    return [c for c in own if not re.search("Vision|Talker|FFNConfig", c.__name__)]


def shrink(config, switch):
    values = SETTINGS | {keys: choices[switch] for keys, choices in SWITCHES.items()}
    for key, old in config.to_dict().items():
        for keys, value in values.items():
            if re.fullmatch(keys, key):
                setattr(config, key, [value] * len(old) if isinstance(old, list) else value)
    if hasattr(config, "moe_intermediate_size") and "intermediate_size" in config.to_dict():
        config.intermediate_size = 2 * INTERMEDIATE  # a dense layer's
    if hasattr(config, "ffn_config"):
        shrink(config.ffn_config, switch)
    if config.model_type.startswith(("deepseek_v2", "deepseek_ocr", "unlimited_ocr")):
        config.norm_topk_prob = False  # as published: transformers ignores it, and DeepSeek's code does not
    config._experts_implementation = "eager"
    return config


def config_of(folder, switch):
    def has_experts(config_class):
        return any(
            "expert" in field.name or field.name == "ffn_config" for field in dataclasses.fields(config_class)
        )

    return shrink(next(filter(has_experts, classes_of(folder, "configuration")))(), switch)


def builds_experts(module_class):
    names = inspect.unwrap(module_class.__init__).__code__.co_names
    return {"experts", "input_linear"} & set(names) and any(name.endswith("Experts") for name in names)


def block_of(folder, config):
    """Returns the first class that holds routed experts, with random weights and no shared expert."""
    block_class = next(
        c for c in classes_of(folder, "modeling") if issubclass(c, nn.Module) and builds_experts(c)
    )
    wanted = inspect.signature(block_class.__init__).parameters
    given = {"layer_idx": 3, "intermediate_size": INTERMEDIATE}
    block = block_class(config, **{name: value for name, value in given.items() if name in wanted}).eval()
    for name, tensor in block.state_dict().items():
        tensor.normal_(std=0 if "shared" in name or name == "bias" else 0.15)
    if hasattr(block, "post_mlp_layernorm"):
        block.post_mlp_layernorm = nn.Identity()
    return block


def weights_of(block):
    if hasattr(block, "input_linear"):
        return {"w13": block.input_linear.weight, "w2": block.output_linear.weight}
    module = block.experts
    if hasattr(module, "mlp"):  # DBRX's
        gate, up, down = (w.view(EXPERTS, -1, HIDDEN) for w in (module.mlp.w1, module.mlp.v1, module.mlp.w2))
        return {"w13": torch.cat([gate, up], 1), "w2": down.mT}
    w13, w2 = module.gate_up_proj if hasattr(module, "gate_up_proj") else module.up_proj, module.down_proj
    weights = {"w13": w13, "w2": w2} if w2.shape[1] == HIDDEN else {"w13": w13.mT, "w2": w2.mT}
    if hasattr(module, "down_proj_bias"):
        weights |= {"b13": module.gate_up_proj_bias, "b2": module.down_proj_bias}
    return weights


def as_read(model, block, x):
    """Returns the layer's output, with the block's weights and the reader's description."""
    tensors = {name: t for name, t in block.state_dict().items() if not re.search("experts\\.|shared", name)}
    (projection,) = (t for t in tensors.values() if t.shape == (EXPERTS, HIDDEN))
    logits = x @ projection.T + tensors.get("router.bias", 0)
    biases = [t.flatten() for name, t in tensors.items() if re.search("(expert|correction)_bias", name)]
    router = model.make_router("cpu")
    router = dataclasses.replace(router, bias=biases[0]) if model.selection_bias else router
    weights = {name: tensor.half().contiguous() for name, tensor in weights_of(block).items()}
    return reference.fused_moe(x, logits, dataclasses.replace(model.make_experts("cpu"), **weights), router)


@torch.no_grad()
@pytest.mark.parametrize("switch", [0, 1])
@pytest.mark.parametrize("folder", FOLDERS)
def test_a_config_is_read_as_its_model_computes_or_the_difference_is_named(tmp_path, folder, switch):
    torch.manual_seed(0)
    config = config_of(folder, switch)
    (tmp_path / "config.json").write_text(json.dumps(config.to_dict()))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        if folder in DIFFERENT:
            with pytest.raises((ValueError, UserWarning), match=r"not supported|no Router routes"):
                resolve(tmp_path)
            return
        try:
            model = resolve(tmp_path)
        except UserWarning as caution:
            if "is unknown" in str(caution):
                pytest.skip(f"{folder} is newer than the reader, which says so")
            raise
    block, x = block_of(folder, config), torch.randn(40, HIDDEN)
    output = block(x[None].clone())
    expected = (output[0] if isinstance(output, tuple) else output).view_as(x)
    assert (model.experts, model.hidden, model.intermediate) == (EXPERTS, HIDDEN, INTERMEDIATE)
    assert (as_read(model, block, x) - expected).norm() < 2e-3 * expected.norm()
