"""From a checkpoint to a model that is ready to serve."""

import torch

from transom.checkpoint.source import Checkpoint
from transom.config import ModelConfig
from transom.errors import TransomError
from transom.nn import Model
from transom.ops import Ops

PRECISIONS = ("float32", "bfloat16", "int8", "int4")


def choose_precision(precision: str, ops: Ops) -> str:
    if precision == "auto":
        return "float32"
    if precision not in PRECISIONS:
        raise TransomError(f"precision must be auto, {', '.join(PRECISIONS)}, not {precision!r}")
    return precision


def load_model(checkpoint: Checkpoint, ops: Ops, precision: str, config: ModelConfig | None = None) -> Model:
    """`config` may differ from the checkpoint's own in what needs no weights, such as windows."""
    with torch.device("meta"):
        model = Model(config or checkpoint.config)
    weights = {name: checkpoint.read(name).to(ops.device, getattr(torch, precision)) for name in model.state_dict()}
    model.load_state_dict(weights, assign=True)
    return model.requires_grad_(False).eval().use(ops)
