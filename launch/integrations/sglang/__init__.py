"""The plug-in for SGLang. Importing it does not import the engine."""

from launch.integrations.serving.versions import check_hooks

__all__ = ["install"]

TESTED = ["1.0.1"]
HOOKS = [
    "sglang.srt.plugins.hook_registry:HookRegistry.register",
    "sglang.srt.arg_groups.resolution_hooks:register_resolution_hook",
    "sglang.srt.model_executor.model_runner:ModelRunner.init_cuda_graphs",
    "sglang.srt.layers.moe.fused_moe_triton.layer:FusedMoE.run_moe_core",
    "sglang.srt.layers.moe.topk:BypassedTopKOutput.to_standard",
    "sglang.srt.layers.quantization.base_config:FusedMoEMethodBase.get_triton_quant_info",
    "sglang.srt.layers.quantization.mxfp4:Mxfp4MoEMethod.process_weights_after_loading",
    "sglang.srt.layers.quantization.modelopt_quant:ModelOptNvFp4FusedMoEMethod.process_weights_after_loading",
]


def install() -> None:
    """Hooks the kernels into SGLang, which calls this once in each of its processes.

    A failure ends the process. SGLang would log an ordinary exception, and then serve with its own kernels.
    """
    try:
        check_hooks("sglang", TESTED, HOOKS)
        from launch.integrations.sglang.hooks import register

        register()
    except Exception as error:
        raise SystemExit(f"cute-moe cannot plug into SGLang: {error}") from error
