"""Finding, before quantising, how to share each input channel's magnitude between activations and weights.

Rounding errs in proportion to |x * b| * |w / b|, which is least at b = sqrt(|w| / |x|) for each channel. Real models
have a few very loud channels, and they are the same for any text, so a short run on random tokens finds them.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from transom.batch import Batch
from transom.checkpoint.source import Checkpoint
from transom.nn import Linear, Model
from transom.ops import Ops
from transom.ops.reference import Matrix

LENGTHS = [64, 32] + [1] * 32  # a first token takes a path of its own, on which all later attention depends
SAMPLED_ROWS = 64  # of a weight, to judge its columns by
FLOOR = 0.1  # of the mean magnitude, added to each: a channel that was quiet here may not always be


def load_all_but_matrices(checkpoint: Checkpoint, model: Model) -> None:
    """Norms, routers and biases, which are small and stay float32."""
    matrices = {f"{name}.weight" for name, module in model.named_modules() if isinstance(module, Linear)}
    small = {name: checkpoint.read(name).float() for name in model.state_dict() if name not in matrices}
    model.load_state_dict(small, assign=True, strict=False)


def find_balances(checkpoint: Checkpoint, advance: Callable[[], None]) -> dict[str, Tensor]:
    """For each `Linear`, by module name, a positive number for each input. `advance` is called after each layer."""
    with torch.device("meta"):
        model = Model(checkpoint.config)
    load_all_but_matrices(checkpoint, model)
    names: dict[Any, str] = {module: name for name, module in model.named_modules() if isinstance(module, Linear)}
    probe = _Probe(checkpoint, names)
    # Tokenizers number common tokens first, so ids are drawn with Zipf's law.
    tokens = np.exp(np.random.RandomState(0).rand(sum(LENGTHS)) * np.log(model.config.vocab_size)).astype(np.int64) - 1
    for block in model.blocks:
        block.register_forward_hook(lambda *_: advance())
    with torch.inference_mode():
        hidden, _ = model.eval().use(probe)(Batch.of(torch.from_numpy(tokens).split(LENGTHS)))
    head = f"{names[model.head or model.embedding]}.weight"
    stride = max(model.config.vocab_size // 16, 1)
    rows = [checkpoint.read(head, slice(at, at + SAMPLED_ROWS)) for at in range(0, model.config.vocab_size, stride)]
    probe.observe("head", hidden, torch.cat(rows).float())
    return {name: probe.balance(name) for name in [*names.values(), "head"] if name != "embedding"}


class _Probe(Ops):
    """Reads each weight when it is needed, and sums the squares of its inputs and of its columns."""

    def __init__(self, checkpoint: Checkpoint, names: dict[Any, str]) -> None:
        super().__init__()
        self.checkpoint, self.names = checkpoint, names
        self.squares: defaultdict[str, Any] = defaultdict(int)

    def embed(self, tokens: Tensor, table: Any, scale: float) -> Tensor:
        rows = [self.checkpoint.read("embedding.weight", slice(token, token + 1)) for token in tokens.tolist()]
        return torch.cat(rows).float() * scale

    def product(self, x: Tensor, matrix: Matrix, expert: int | None = None) -> Tensor:
        name, part = self.names[matrix], slice(None) if expert is None else slice(expert, expert + 1)
        weight = self.checkpoint.read(f"{name}.weight", part).flatten(0, -2).float()
        self.observe(name, x, weight[:: max(len(weight) // SAMPLED_ROWS, 1)])
        return F.linear(x, weight, None if matrix.bias is None else matrix.bias[part].flatten())

    def observe(self, name: str, x: Tensor, weight: Tensor) -> None:
        # Each token counts alike, or the first, whose activations are huge, would drown the rest.
        inputs = F.normalize(x, dim=1).square().sum(0)
        self.squares[_shared_name(name)] += torch.stack((inputs, weight.square().sum(0)))

    def balance(self, name: str) -> Tensor:
        sizes = self.squares[_shared_name(name)].sqrt()
        inputs, weights = sizes / sizes.mean(1, keepdim=True) + FLOOR
        return (weights / inputs).sqrt().nan_to_num(1.0)


def _shared_name(name: str) -> str:
    """Gate and up read one quantised input, so they have one balance."""
    return name.replace(".experts.gate", ".experts.up")
