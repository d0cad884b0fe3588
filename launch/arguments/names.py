"""The names of the tensors that a call writes, or that no caller names."""

from typing import Any

import torch

Tensors = dict[str, Any]  # a call's tensors by name, with None for one that was not given
Outputs = dict[str, tuple[tuple[int, ...], torch.dtype]]  # shapes and types, by name

SHARED_PREFIX = "shared_"  # of the names of a shared expert's tensors
WORKSPACE = "workspace"
COPIES = "copies"  # of views. They lie apart from the workspace, whose size does not depend on strides.
PARTIAL_SUM = "partial_sum"  # this rank's part, when the process group makes the sum
PEERS, COMM_STATE = "peers", "comm_state"  # a Communicator's

# Arguments that a call writes, though they are not among its results. `torch.compile` has to know them.
WRITTEN_IN_PLACE = ("out_ids", "out_weights", "expert_load", COMM_STATE, WORKSPACE)
