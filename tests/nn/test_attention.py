"""SlidingWindowAttention as a module of its own."""

import math

import pytest
import torch
from torch.nn import functional as F

from transom import TransomError
from transom.nn import SlidingWindowAttention


def marker(window, **settings):
    """Queries are zero and values pass through, so each output is the mean of the inputs in view."""
    attention = SlidingWindowAttention(2, 1, window=window, **settings).requires_grad_(False)
    attention.query.weight.zero_()
    attention.value.weight.copy_(torch.eye(2))
    attention.output.weight.copy_(torch.eye(2))
    return attention


def positions(length):
    return torch.arange(float(length))[:, None].repeat(1, 2)


def by_the_definition(attention, x, heads, window, theta):
    """Dense attention over [batch, length, dim], with pairs turned as complex numbers."""
    q, k, v = (
        F.linear(x, matrix.weight).unflatten(-1, (-1, x.shape[-1] // heads)).transpose(1, 2)
        for matrix in (attention.query, attention.key, attention.value)
    )
    at, half = torch.arange(x.shape[1]), q.shape[-1] // 2
    turn = torch.exp(1j * at[:, None] * theta ** (-torch.arange(half) / half))
    q, k = (torch.view_as_real(torch.complex(*part.chunk(2, -1)) * turn).flatten(-2) for part in (q, k))
    distance = at[:, None] - at
    mask = (distance >= 0) & (distance < (window or math.inf))
    mixed = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
    return F.linear(mixed.transpose(1, 2).flatten(2), attention.output.weight)


def test_a_window_holds_the_token_and_those_just_before_it():
    x = positions(8).requires_grad_()
    y = marker(4)(x)[:, 0]
    assert y.tolist() == pytest.approx([0, 0.5, 1, 1.5, 2.5, 3.5, 4.5, 5.5])
    y[7].backward()
    assert x.grad[:, 0].tolist() == [0, 0, 0, 0, 0.25, 0.25, 0.25, 0.25]


def test_no_window_sees_everything():
    assert marker(None)(positions(5000))[4999, 0].item() == pytest.approx(2499.5, rel=1e-5)


def test_sinks_stay_in_view():
    assert marker(4, sinks=2)(positions(10))[9, 0].item() == pytest.approx((0 + 1 + 6 + 7 + 8 + 9) / 6)


@pytest.mark.parametrize(("window", "length"), [(1, 5), (7, 30), (None, 30), (100, 300)])
def test_outputs_and_gradients_follow_the_definition(window, length):
    torch.manual_seed(0)
    attention = SlidingWindowAttention(dim=32, heads=4, kv_heads=2, window=window, rope_theta=50.0)
    for parameter in attention.parameters():
        parameter.data.normal_(std=0.2)
    x, pull = torch.randn(2, length, 32, requires_grad=True), torch.randn(2, length, 32)
    ours, theirs = (
        (y, *torch.autograd.grad(y, [x, *attention.parameters()], pull))
        for y in (attention(x), by_the_definition(attention, x, 4, window, 50.0))
    )
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-3)


def test_leading_axes_are_separate_sequences():
    attention, x = SlidingWindowAttention(16, 2, window=3), torch.randn(2, 3, 5, 16)
    torch.testing.assert_close(attention(x)[1, 2], attention(x[1, 2]))


@pytest.mark.parametrize("how", ["cast", "autocast"])
def test_low_precision_does_not_round_positions(how):
    """Token t scores key 0 by cos(t) and every other key by 0; only key 0 has a value. bfloat16 has no 257."""
    attention = marker(None, scale=1.0, bias=True)
    attention.query.bias.copy_(torch.tensor([1.0, 0.0]))
    attention.key.weight.copy_(torch.eye(2))
    x = torch.zeros(258, 2)
    x[0, 0] = 1
    with torch.autocast("cpu", torch.bfloat16, enabled=how == "autocast"):
        y = attention(x) if how == "autocast" else attention.bfloat16()(x.bfloat16())
    cosines = [math.log(t * y[t, 0].item() / (1 - y[t, 0].item())) for t in (256, 257)]
    assert cosines == pytest.approx([-0.040, 0.819], abs=0.02)


def test_the_head_size_need_not_be_the_width_over_the_heads():
    attention = SlidingWindowAttention(40, 4, 2, head_dim=8)
    shapes = [tuple(matrix.weight.shape) for matrix in (attention.query, attention.key, attention.output)]
    assert shapes == [(32, 40), (16, 40), (40, 32)]
    assert attention.spec.scale == pytest.approx(1 / math.sqrt(8))
    assert SlidingWindowAttention(40, 4, 2).spec.head_dim == 10


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"window": 0}, "window"),
        ({"kv_heads": 3}, "3 key/value heads"),
        ({"head_dim": 5}, "even head size"),
        ({"window": 4, "sinks": -1}, "sinks"),
        ({"qk_norm": "heads"}, "qk_norm"),
    ],
)
def test_impossible_settings_are_refused(settings, cause):
    with pytest.raises(TransomError, match=cause):
        SlidingWindowAttention(dim=32, heads=4, **settings)
