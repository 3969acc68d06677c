"""Feed-forward layers: a stack of experts, of which a router chooses a few for each token."""

from torch import Tensor

from transom.config import Activation, require_choice, require_count, require_positive
from transom.nn.layers import Layer, Linear
from transom.nn.router import Router, Routing, RoutingPolicy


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
        selection_bias: bool = False,
        shared_experts: int = 0,
        policy: RoutingPolicy | None = None,
        gated: bool = True,
        activation: Activation = "silu",
        bias: bool = False,
    ) -> None:
        super().__init__()
        require_count(shared_experts=shared_experts)
        self.router = Router(dim, experts, top_k, renormalise, selection_bias, policy) if experts > 1 else None
        self.experts = Experts(dim, hidden, experts, gated, activation, bias)
        self.shared = None
        if shared_experts and experts > 1:  # experts that take every token add up to one wider dense layer
            self.shared = SparseMoE(dim, shared_experts * hidden, 1, gated=gated, activation=activation, bias=bias)

    def forward(self, x: Tensor) -> tuple[Tensor, Routing | None]:
        """Map x [..., dim] to the same shape. The routing lists its tokens in one flat run."""
        if x.ndim != 2:
            y, routing = self.forward(x.reshape(-1, x.shape[-1]))
            return y.view(x.shape), routing
        routing = self.router(x) if self.router else None
        y = self.experts(x, routing)
        return (self.ops.add(y, self.shared(x)[0], 1.0) if self.shared else y), routing
