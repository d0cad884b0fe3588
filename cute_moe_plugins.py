"""The entry points that vLLM and SGLang call as they start.

They lie outside `launch`, so that without the switch nothing else is imported.
"""

import os

SWITCH = "CUTE_MOE"


def _is_switched_on() -> bool:
    value = os.environ.get(SWITCH, "")
    if value not in ("", "0", "1"):  # SGLang would log an ordinary exception, and serve without us
        raise SystemExit(f"{SWITCH}={value!r}; it must be 1 to serve with cute-moe, or else 0 or unset")
    return value == "1"


def vllm() -> None:
    if _is_switched_on():
        from launch.integrations.vllm.plugin import install

        install()


def sglang() -> None:
    if _is_switched_on():
        from launch.integrations.sglang import install

        install()
