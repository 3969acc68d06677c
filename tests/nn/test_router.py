"""What training adds to a router's choice, and the variants that also serve."""

import pytest
import torch

from transom.nn import Router, RoutingPolicy, SparseMoE


def fed_logits(experts, top_k, renormalise=True, **policy):
    router = Router(experts, experts, top_k, renormalise, policy=RoutingPolicy(**policy))
    router.weight.data = torch.eye(experts)
    return router


@pytest.mark.parametrize(
    ("drop", "factor", "kept"), [("position", 1, [0, 1]), ("score", 1, [1, 3]), ("score", 5, [0, 1, 2, 3])]
)
def test_a_full_expert_drops_by_position_or_by_score(drop, factor, kept):
    moe = SparseMoE(2, 4, 2, 1, renormalise=False, policy=RoutingPolicy(capacity_factor=factor, drop=drop))
    moe.router.weight.data = torch.eye(2)
    x = torch.tensor([[p, 1 - p] for p in (0.6, 0.9, 0.7, 0.8)]).log()
    y, routing = moe(x)
    assert y.any(1).nonzero().flatten().tolist() == kept
    assert (routing.dropped, routing.counts.tolist()) == (4 - len(kept), [4, 0])
    served, routing = moe.eval()(x)
    assert served.any(1).all() and routing.dropped == 0
    torch.testing.assert_close(y[kept], served[kept])


@pytest.mark.parametrize("drop", ["position", "score"])
def test_overflow_equals_a_plain_queue(drop):
    torch.manual_seed(0)
    x, scale = torch.randn(50, 5) + torch.arange(5), torch.tensor([1, 1, 1, 1, 1.5])
    common = {"random_second": True, "key": (1,)}
    free = fed_logits(5, 2, **common)(x)
    routing = fed_logits(5, 2, capacity_factor=1.1, drop=drop, capacity_scale=scale, **common)(x)
    pairs, room = [(t, k) for t in range(50) for k in range(2) if free.gates[t, k]], [22, 22, 22, 22, 33]
    expected = free.gates.detach().clone()
    for pair in pairs if drop == "position" else sorted(pairs, key=lambda pair: -free.gates[pair]):
        room[free.experts[pair]] -= 1
        expected[pair] *= room[free.experts[pair]] >= 0
    assert torch.equal(routing.gates, expected)
    assert routing.dropped == (expected != free.gates).sum() > 0


def test_the_second_expert_is_kept_with_twice_its_gate_as_the_chance():
    x = torch.tensor([0.72, 0.18, 0.1]).log().expand(4000, 3)
    routing = fed_logits(3, 2, random_second=True, key=(0,))(x)
    assert routing.gates[:, 0].tolist() == pytest.approx([0.8] * 4000)
    assert (routing.gates[:, 1] > 0).float().mean().item() == pytest.approx(0.4, abs=0.025)
    assert routing.dropped == 0


def test_noise_and_jitter_have_their_stated_sizes_and_stop_in_inference():
    x, noisy = torch.ones(4000, 2), fed_logits(2, 2, noise=0.3, key=(0,))
    routing = noisy(x)
    assert routing.gates.log().diff().square().mean().sqrt().item() == pytest.approx(0.3 * 2**0.5, rel=0.05)
    assert torch.equal(routing.logits, x) and (routing.preferred[:, 0] == 0).all()
    assert (noisy.eval()(x).gates == 0.5).all()
    jittered = fed_logits(2, 2, jitter=0.1)
    assert [bound.item() for bound in jittered(x).logits.aminmax()] == pytest.approx([0.9, 1.1], abs=1e-3)
    assert not torch.equal(jittered(x).logits, jittered(x).logits)


def test_a_selection_bias_moves_the_choice_and_not_the_gates():
    router = Router(3, 3, 2, renormalise=False, selection_bias=True)
    router.weight.data, router.bias = torch.eye(3), torch.tensor([0.0, 0, 5])
    routing = router(torch.tensor([[0.6, 0.3, 0.1]]).log())
    assert routing.experts.tolist() == [[2, 0]]
    assert routing.gates[0].tolist() == pytest.approx([0.1, 0.6])


def test_shared_experts_take_every_token():
    moe, x = SparseMoE(6, 5, 4, shared_experts=2), torch.randn(9, 6)
    gate, up, down = (getattr(moe.shared.experts, name).weight[0] for name in ("gate", "up", "down"))
    y, routing = moe(x)
    assert up.shape == (10, 6)
    shared = (torch.nn.functional.silu(x @ gate.T) * (x @ up.T)) @ down.T
    torch.testing.assert_close(y - moe.experts(x, routing), shared, atol=1e-8, rtol=1e-4)
