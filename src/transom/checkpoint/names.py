"""Matches a model's parameters with a checkpoint's tensors, through a table of names."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch

from transom.checkpoint.stored import StoredStack, StoredTensor
from transom.config import ModelConfig
from transom.errors import TransomError
from transom.nn import Model


@dataclass(frozen=True)
class FeedForwardNames:
    """One way to store a feed-forward layer.

    With no router the layer is dense. A name with `{expert}` is one tensor per expert; any other holds all the
    experts. When gate and up share a name, each expert has its gate rows first, then its up rows.
    """

    prefix: str
    router: str | None
    gate: str
    up: str
    down: str


@dataclass(frozen=True)
class TensorNames:
    """The stored names of `nn.Model`'s modules, without the final `.weight` or `.bias`."""

    modules: Mapping[str, str]
    block_prefix: str  # holds `{layer}`
    block_modules: Mapping[str, str]
    feed_forward: tuple[FeedForwardNames, ...]


def match_parameters(
    config: ModelConfig, names: TensorNames, tensors: Mapping[str, StoredTensor], source: str
) -> dict[str, StoredTensor | StoredStack]:
    """Find every parameter of the model. A tensor that is missing, left over or of the wrong shape is refused."""
    unused = set(tensors)

    def take(name: str, *shape: int) -> StoredTensor:
        if name not in tensors:
            raise TransomError(f"{source} has no tensor {name}, which its config calls for; the two do not match")
        unused.discard(name)
        return tensors[name].checked(shape)

    def take_feed_forward(layer: int, module: str, kind: str, shape: torch.Size) -> StoredTensor | StoredStack:
        prefix, experts = names.block_prefix.format(layer=layer), config.layers[layer].experts
        layout = _layout_in_use(names.feed_forward, prefix, experts, tensors)
        prefix += layout.prefix
        if experts == 1:  # a router over one expert always gives it a gate of 1
            unused.discard(f"{prefix}{layout.router}")
        role = module.rpartition(".")[2]
        name = prefix + getattr(layout, role).replace(".weight", f".{kind}")
        if role == "router":
            return take(name, *shape)
        if layout.router is None or "{expert}" in name:
            return StoredStack(tuple(take(name.format(expert=expert), *shape[1:]) for expert in range(experts)))
        if role == "down" or layout.gate != layout.up:
            return take(name, *shape)
        fused, half = take(name, experts, 2 * shape[1], *shape[2:]), int(role == "up")
        return StoredStack(tuple(fused.run(2 * expert + half, shape[1:]) for expert in range(experts)))

    with torch.device("meta"):
        model = Model(config)
    found: dict[str, StoredTensor | StoredStack] = {}
    for name, parameter in model.named_parameters():
        module, _, kind = name.rpartition(".")
        if module in names.modules:
            found[name] = take(f"{names.modules[module]}.{kind}", *parameter.shape)
            continue
        _, layer, module = module.split(".", 2)
        if module in names.block_modules:
            prefix = names.block_prefix.format(layer=layer)
            found[name] = take(f"{prefix}{names.block_modules[module]}.{kind}", *parameter.shape)
        else:
            found[name] = take_feed_forward(int(layer), module, kind, parameter.shape)
    if unused:
        more = f" and {len(unused) - 1} more" * (len(unused) > 1)
        raise TransomError(f"{source} has tensors left over, which its config has no place for: {min(unused)!r}{more}")
    return found


def _layout_in_use(
    layouts: tuple[FeedForwardNames, ...], prefix: str, experts: int, stored: Collection[str]
) -> FeedForwardNames:
    """The layout with the most names present, so that a missing tensor is reported in the file's own spelling."""

    def present(layout: FeedForwardNames) -> int:
        matrices = (layout.gate, layout.up, layout.down)
        return sum(prefix + layout.prefix + name.format(expert=0) in stored for name in matrices)

    return max((layout for layout in layouts if layout.router or experts == 1), key=present)
