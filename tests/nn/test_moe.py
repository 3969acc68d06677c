"""SparseMoE as a module of its own."""

import pytest
import torch
from torch.nn import functional as F

from transom import TransomError
from transom.nn import SparseMoE


def routed_by(rows, top_k):
    weight = torch.as_tensor(rows)
    moe = SparseMoE(dim=weight.shape[1], hidden=4, experts=len(weight), top_k=top_k)
    moe.router.weight.data.copy_(weight)
    return moe


def by_the_definition(moe, x, top_k, renormalise, gated):
    """Run every expert on every token, and weigh those not chosen by zero."""
    probabilities = (x @ moe.router.weight.T).softmax(-1)
    gates = probabilities * (probabilities >= probabilities.topk(top_k).values[:, -1:])
    if renormalise:
        gates = gates / gates.sum(-1, keepdim=True)
    up = x @ moe.experts.up.weight.mT
    hidden = F.silu(x @ moe.experts.gate.weight.mT) * up if gated else F.gelu(up)
    return torch.einsum("te,etd->td", gates, hidden @ moe.experts.down.weight.mT)


@pytest.mark.parametrize("gated", [True, False], ids=["swiglu", "gelu"])
@pytest.mark.parametrize(("top_k", "renormalise"), [(1, False), (2, True), (2, False), (5, True)])
def test_outputs_and_gradients_follow_the_definition(gated, top_k, renormalise):
    torch.manual_seed(0)
    moe = SparseMoE(12, 7, 5, top_k, renormalise=renormalise, gated=gated, activation="silu" if gated else "gelu")
    for parameter in moe.parameters():
        parameter.data.normal_(std=0.4)
    x, pull = torch.randn(23, 12, requires_grad=True), torch.randn(23, 12)
    ours, theirs = (
        (y, *torch.autograd.grad(y, [x, *moe.parameters()], pull))
        for y in (moe(x)[0], by_the_definition(moe, x, top_k, renormalise, gated))
    )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def test_counts_list_every_expert_and_idle_ones_get_no_gradient():
    moe = routed_by([[1.0, 0], [-1, -1], [0, 1], [-1, -1]], top_k=1)
    y, routing = moe(torch.tensor([[1.0, 0]] * 5 + [[0, 1.0]] * 3))
    assert (routing.counts.tolist(), routing.dropped) == ([5, 0, 3, 0], 0)
    y.sum().backward()
    assert moe.experts.down.weight.grad.flatten(1).any(1).tolist() == [True, False, True, False]


@pytest.mark.parametrize("shape", [(16,), (0, 16), (2, 3, 16), (2, 1, 3, 16)])
def test_any_leading_axes_are_tokens(shape):
    moe, x = SparseMoE(dim=16, hidden=32, experts=4, top_k=2), torch.randn(shape)
    y, routing = moe(x)
    torch.testing.assert_close(y, moe(x.reshape(-1, 16))[0].view(shape))
    assert routing.experts.shape == routing.gates.shape == (x.numel() // 16, 2)
    assert routing.counts.sum() == routing.experts.numel()
    assert routing.balance_loss.isfinite()


def test_the_balance_loss_takes_one_softmax_and_trains_the_router():
    logits = torch.tensor([0.7, 0.1, 0.1, 0.1]).log()
    moe = routed_by(logits[:, None], top_k=1)
    _, routing = moe(torch.ones(6, 1))
    torch.testing.assert_close(routing.logits, logits.expand(6, 4))
    assert routing.balance_loss.item() == pytest.approx(2.8)
    routing.balance_loss.backward()
    assert moe.router.weight.grad.sign().flatten().tolist() == [1, -1, -1, -1]


def test_perfect_balance_scores_one_for_any_top_k():
    rows = torch.eye(4) + 0.5 * torch.eye(4).roll(1, 0)
    assert [routed_by(rows, k)(torch.eye(4))[1].balance_loss.item() for k in (1, 2)] == pytest.approx([1, 1])


@pytest.mark.parametrize("how", ["cast", "autocast"])
def test_low_precision_does_not_tie_the_router_scores(how):
    moe = routed_by([[8, 0], [8, 1 / 128], [8, 1 / 64], [0, 0]], top_k=2)
    with torch.autocast("cpu", torch.bfloat16, enabled=how == "autocast"):
        y, routing = (moe if how == "autocast" else moe.bfloat16())(torch.ones(1, 2, dtype=torch.bfloat16))
    assert routing.experts.tolist() == [[2, 1]]
    assert y.dtype == torch.bfloat16


def test_true_ties_go_to_the_lower_expert():
    assert routed_by([[0.0], [1], [1], [1]], top_k=2)(torch.ones(1, 1))[1].experts.tolist() == [[1, 2]]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"top_k": 5}, "only 4 experts"), ({"experts": 0}, "experts"), ({"activation": "relu"}, "activation")],
)
def test_impossible_settings_are_refused(settings, cause):
    with pytest.raises(TransomError, match=cause):
        SparseMoE(**{"dim": 8, "hidden": 8, "experts": 4} | settings)
