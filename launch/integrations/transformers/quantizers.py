"""Takes the place of the two quantisers that would widen a checkpoint's experts, or repack them."""

import functools
import json
import warnings
from typing import Any

from transformers import modeling_utils
from transformers.quantizers import AutoHfQuantizer, HfQuantizer
from transformers.quantizers.quantizer_compressed_tensors import CompressedTensorsHfQuantizer

from launch.integrations.transformers import experts, packed
from launch.weights.schemes import Scheme


class _KeepsExpertsPacked(HfQuantizer):
    """The loader shows a quantiser the model and the files first, and then the model's conversions."""

    is_trainable = False
    is_compileable = True

    def __init__(self, quantization_config: Any, scheme: Scheme) -> None:
        super().__init__(quantization_config, pre_quantized=True)
        self._scheme = scheme

    def preprocess_model(self, model: Any, dtype: Any = None, **keywords: Any) -> None:
        if not keywords.get("checkpoint_files"):
            raise ValueError(f"{experts.NAME} loads quantised experts from files, and not from a state_dict")
        self._loading = model, keywords["checkpoint_files"]
        super().preprocess_model(model, dtype, **keywords)

    def _pack_for(self, conversions: list[Any]) -> list[Any]:
        model, files = self._loading
        del self._loading  # the model will hold this quantiser
        checkpoint = {}
        for file in files:
            checkpoint.update(modeling_utils.load_state_dict(file, map_location="meta"))
        packed.pack_experts(model, checkpoint, conversions, self._scheme)
        return conversions


class Mxfp4Quantizer(_KeepsExpertsPacked):
    """gpt-oss has nothing quantised but its experts, so it needs none of transformers' own kernels."""

    def update_weight_conversions(self, conversions: list[Any], *_: Any) -> list[Any]:
        return self._pack_for(conversions + packed.mxfp4_conversions())

    def is_serializable(self) -> bool:
        return True


class CompressedTensorsQuantizer(_KeepsExpertsPacked, CompressedTensorsHfQuantizer):
    """Leaves other layers to compressed-tensors, and the experts too if the kernels lack their format."""

    _is_packed = True

    def update_weight_conversions(self, conversions: list[Any], *model: Any) -> list[Any]:
        stacking = list(filter(packed.stacks_experts, conversions))
        others = super().update_weight_conversions([c for c in conversions if c not in stacking], *model)
        ours = [conversion for theirs in stacking for conversion in packed.compressed_conversions(theirs)]
        try:
            return self._pack_for(ours + others)
        except packed.FormatError as reason:
            warnings.warn(f"{reason}. So transformers widens all the experts to 16 bits", stacklevel=1)
            self._is_packed = False
            return super().update_weight_conversions(conversions, *model)

    def is_serializable(self) -> bool:
        """Returns False for packed experts, which keep only the tensors that they use."""
        return not self._is_packed and super().is_serializable()


_QUANTIZERS = {"mxfp4": Mxfp4Quantizer, "compressed-tensors": CompressedTensorsQuantizer}


def _quantizer_for(config: Any, asked: Any) -> Any:
    """Returns our quantiser for a checkpoint's config and the caller's `quantization_config`, or None."""
    text = config.get_text_config(decoder=True)
    saved = getattr(config, "quantization_config", None) or getattr(text, "quantization_config", None)
    if text._experts_implementation != experts.NAME or not saved:
        return None
    if (kind := _QUANTIZERS.get(dict(saved).get("quant_method", ""))) is None:
        return None
    merged = AutoHfQuantizer.merge_quantization_configs(saved, asked)
    if merged.dequantize or not getattr(merged, "is_quantization_compressed", True):
        return None
    unparsed = saved if isinstance(saved, dict) else {}  # it may have keys that transformers leaves out
    return kind(merged, Scheme(unparsed | json.loads(merged.to_json_string(use_diff=False))))


def install() -> None:
    """Extends the function with which `from_pretrained` chooses a quantiser."""
    theirs = modeling_utils.get_hf_quantizer

    @functools.wraps(theirs)
    def choose(config: Any, quantization_config: Any, device_map: Any, *others: Any, **keywords: Any) -> Any:
        if (quantizer := _quantizer_for(config, quantization_config)) is None:
            return theirs(config, quantization_config, device_map, *others, **keywords)
        config.quantization_config = quantizer.quantization_config
        quantizer.validate_environment(device_map=device_map)
        return quantizer, config, device_map

    modeling_utils.get_hf_quantizer = choose
