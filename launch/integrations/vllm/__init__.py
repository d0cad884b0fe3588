"""vLLM's `fused_experts` as a function, and in `plugin`, the back end that `CUTE_MOE=1` selects.

Importing this package does not import vLLM.
"""

from launch.integrations.vllm.function import as_experts, fused_experts, why_unsupported

__all__ = ["as_experts", "fused_experts", "why_unsupported"]
