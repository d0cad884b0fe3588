"""Finds out whether GPUs are joined by NVLink."""

from collections.abc import Set

_MOST_GPUS_ON_PCIE = 2  # more would all write to each other at once, through the same PCIe switches


def why_slow(own: str, gpus: Set[str]) -> str | None:
    """Returns why this GPU's links to the others are too slow for the fused sum to be the default, or None.

    GPUs are given by UUID. Unlike CUDA, NVML also knows those that CUDA_VISIBLE_DEVICES hides.
    """
    if len(gpus) <= _MOST_GPUS_ON_PCIE:
        return None
    import pynvml

    try:
        pynvml.nvmlInit()
        try:
            handles = {uuid: pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}") for uuid in gpus}
            statuses = {
                pynvml.nvmlDeviceGetP2PStatus(handles[own], handles[other], pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
                for other in gpus - {own}
            }
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        return f"NVML cannot tell whether the {len(gpus)} GPUs are joined by NVLink ({error})"
    if statuses != {pynvml.NVML_P2P_STATUS_OK}:
        return f"some of the {len(gpus)} GPUs are joined only by PCIe"
    return None
