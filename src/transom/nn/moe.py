"""Feed-forward layers: a stack of experts, and the router that chooses among them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from transom.config import Activation, require_choice, require_positive
from transom.errors import TransomError
from transom.nn.layers import Layer, Linear, initial_weight


@dataclass(frozen=True)
class Routing:
    """What one router decided for one batch."""

    logits: Tensor  # [tokens, experts], float32, before any softmax
    experts: Tensor  # [tokens, top_k], best first
    gates: Tensor  # [tokens, top_k]

    @property
    def counts(self) -> Tensor:
        """[experts]: how many tokens chose each."""
        return torch.bincount(self.experts.flatten(), minlength=self.logits.shape[-1])

    @property
    def dropped(self) -> Tensor:
        """How many assignments had no effect, because their gate is zero."""
        return (self.gates == 0).sum()

    @property
    def balance_loss(self) -> Tensor:
        """experts * sum(share of assignments * mean probability): 1 when balanced, experts / top_k when collapsed."""
        shares = self.counts / max(self.experts.numel(), 1)
        probabilities = self.logits.softmax(-1).sum(0) / max(len(self.logits), 1)
        return len(shares) * (shares * probabilities).sum()


class Router(Layer):
    def __init__(self, dim: int, experts: int, top_k: int, renormalise: bool = True) -> None:
        super().__init__()
        require_positive(dim=dim, experts=experts, top_k=top_k)
        if top_k > experts:
            raise TransomError(f"top_k is {top_k}, but there are only {experts} experts")
        self.weight = initial_weight(experts, dim)
        self.top_k, self.renormalise = top_k, renormalise

    def forward(self, x: Tensor) -> Routing:
        return Routing(*self.ops.route(x, self.weight, self.top_k, self.renormalise))


class Experts(Layer):
    """down(act(gate(x)) * up(x)), or down(act(up(x))) when not gated, with one matrix of each kind per expert."""

    def __init__(
        self,
        dim: int,
        hidden: int,
        experts: int,
        gated: bool = True,
        activation: Activation = "silu",
        bias: bool = False,
    ) -> None:
        super().__init__()
        require_positive(dim=dim, hidden=hidden, experts=experts)
        require_choice("activation", activation, Activation)
        self.gate = Linear(experts, hidden, dim, bias=bias) if gated else None
        self.up = Linear(experts, hidden, dim, bias=bias)
        self.down = Linear(experts, dim, hidden, bias=bias)
        self.activation = activation

    def forward(self, x: Tensor, routing: Routing | None = None) -> Tensor:
        choice = None if routing is None else (routing.experts, routing.gates)
        return self.ops.experts(x, choice, self.gate, self.up, self.down, self.activation)


class SparseMoE(Layer):
    """Each token visits `top_k` of the experts. With one expert there is no router: that is a dense layer."""

    def __init__(
        self,
        dim: int,
        hidden: int,
        experts: int,
        top_k: int = 2,
        *,
        renormalise: bool = True,
        gated: bool = True,
        activation: Activation = "silu",
        bias: bool = False,
    ) -> None:
        super().__init__()
        self.router = Router(dim, experts, top_k, renormalise) if experts > 1 else None
        self.experts = Experts(dim, hidden, experts, gated, activation, bias)

    def forward(self, x: Tensor) -> tuple[Tensor, Routing | None]:
        """Map x [..., dim] to the same shape. The routing lists its tokens in one flat run."""
        if x.ndim != 2:
            y, routing = self.forward(x.reshape(-1, x.shape[-1]))
            return y.view(x.shape), routing
        routing = self.router(x) if self.router else None
        return self.experts(x, routing), routing
