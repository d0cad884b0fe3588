"""The config reader and the loader, against the MoE block of every model in the installed transformers."""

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
from safetensors.torch import save_file
from torch import nn
from torch.overrides import TorchFunctionMode

from launch import load_layer, reference
from launch.profiling.models import resolve
from tests.integration.support import in_fp32

EXPERTS, HIDDEN, INTERMEDIATE, LAYER = 16, 64, 48, 3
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
    "(moe_)?n(um)?_shared_experts": 2,
    r"(moe_)?shared_(experts?_)?intermediate_size|share_expert_dim": 80,
}
SWITCHES = {
    "norm_topk_prob|moe_renormalize|use_expert_bias": (False, True),
    "topk_method": ("group_limited_greedy", "greedy"),
    "expert_selection_fn": ("softmax", "sigmoid"),
    "moe_normalize_expert_weights": (None, 1.0),
    "shared_expert_combination_strategy": ("sum", "average"),
    "swiglu_limits|expert_swiglu_limit_list": ([0] * 8, [0.75] * 8),
    "swiglu_limits_shared|share_expert_swiglu_limit_list": ([0.5] * 8, [0] * 8),
}
# The reader may say that it cannot follow these. It must follow all others that it knows.
DIFFERENT = {
    "diffusion_gemma", "ergo", "gemma4", "inkling", "inkling2", "inkling2_loop", "kolibri1", "kolibri1_1",
    "muse_spark", "phimoe", "zaya",
}  # fmt: skip
# These have a step around their routed experts, by the value of the switch.
OTHER_BLOCKS = {"axk1": (0, 1), "cohere2_moe": (1,), "ernie4_5_vl_moe": (0, 1), "jetmoe": (0, 1)}


def classes_of(folder, kind):
    module = importlib.import_module(f"transformers.models.{folder}.{kind}_{folder}")
    own = (c for c in vars(module).values() if inspect.isclass(c) and c.__module__ == module.__name__)
    return [c for c in own if not re.search("Vision|Talker|FFNConfig", c.__name__)]


def shrink(config, switch):
    values = SETTINGS | {keys: choices[switch] for keys, choices in SWITCHES.items()}
    for key, old in config.to_dict().items():
        for keys, value in values.items():
            if re.fullmatch(keys, key):
                is_repeated = isinstance(old, list) and not isinstance(value, list)
                setattr(config, key, [value] * len(old) if is_repeated else value)
    if hasattr(config, "moe_intermediate_size") and "intermediate_size" in config.to_dict():
        config.intermediate_size = 2 * INTERMEDIATE  # a dense layer's
    if hasattr(config, "ffn_config"):
        shrink(config.ffn_config, switch)
    if config.model_type.startswith(("deepseek_v2", "deepseek_ocr", "unlimited_ocr")):
        config.norm_topk_prob = False  # as published: transformers ignores it, and DeepSeek's code does not
    if config.model_type == "deepseek_v4":
        config.n_shared_experts = 1  # as published: transformers ignores it
        config.mlp_layer_types = ["moe"] * config.num_hidden_layers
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
    """Returns the first class that holds routed experts, with random weights that fp16 can hold."""
    block_class = next(
        c for c in classes_of(folder, "modeling") if issubclass(c, nn.Module) and builds_experts(c)
    )
    wanted = inspect.signature(block_class.__init__).parameters
    given = {"layer_idx": LAYER, "intermediate_size": INTERMEDIATE}
    block = block_class(config, **{name: value for name, value in given.items() if name in wanted}).eval()
    if folder.startswith("granite") and hasattr(config, "shared_intermediate_size"):  # their layer adds it
        block.shared_mlp = next(c for c in classes_of(folder, "modeling") if c.__name__.endswith("MLP"))(
            config
        )
        block.register_forward_hook(lambda _, given, y: first_of(y) + block.shared_mlp(*given))
    for tensor in block.state_dict().values():
        tensor.copy_(torch.randn(tensor.shape).mul(0.15).half())
    return block


def first_of(output):
    return output[0] if isinstance(output, tuple) else output


def output_of(block, x):
    return first_of(block(x[None].clone())).view_as(x)


def routed_part(block):
    """Returns the block with all that is around its routed experts made to do nothing."""
    for name, tensor in block.state_dict().items():
        if "shared" in name or name == "bias":
            tensor.zero_()
    block.post_mlp_layernorm = nn.Identity()
    block.shared_expert_combination_strategy = "sum"
    return block


class LogitsType(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function is nn.functional.linear and args[1].shape == (EXPERTS, HIDDEN):
            self.dtype = result.dtype
        return result


def rounds_logits(folder, config):
    """Returns whether the block of a bf16 model makes its logits in bf16."""
    torch.set_default_dtype(torch.bfloat16)
    try:
        with LogitsType() as logits:
            output_of(block_of(folder, config), torch.randn(1, HIDDEN))
    finally:
        torch.set_default_dtype(torch.float32)
    return logits.dtype == torch.bfloat16


def save(block, folder):
    """Saves the block as a layer: the matrices of experts in fp16, and the router in fp32."""
    tensors = {
        f"model.layers.{LAYER}.mlp.{name}": tensor.half()
        if re.search("proj|linear|experts.[mf]", name)
        else tensor
        for name, tensor in block.state_dict().items()
    }
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")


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
    assert (model.experts, model.hidden, model.intermediate) == (EXPERTS, HIDDEN, INTERMEDIATE)
    assert model.round_logits == rounds_logits(folder, config)
    save(block, tmp_path)
    if switch in OTHER_BLOCKS.get(folder, ()):
        with pytest.warns(UserWarning, match="which is left out"):
            resolve(tmp_path, block=True)
        with pytest.raises(ValueError, match="which is not supported"):
            load_layer(tmp_path, LAYER, device="cpu")
    else:
        expected = output_of(block, x)
        assert (
            in_fp32(load_layer(tmp_path, LAYER, device="cpu"), x) - expected
        ).norm() < 1e-5 * expected.norm()
    expected = output_of(routed_part(block), x)
    assert (as_read(model, block, x) - expected).norm() < 2e-3 * expected.norm()
