"""The whole model over ragged batches."""

from dataclasses import replace

import pytest
import torch
from tiny import tiny_config, tiny_model

from transom.batch import Batch
from transom.config import LayerConfig


def logits(model, *sequences):
    return model.logits(model(Batch.of(sequences))[0]).split([len(sequence) for sequence in sequences])


def test_packed_documents_do_not_see_each_other():
    model, second = tiny_model(tiny_config(windows=(4, None))), [1, 21, 22, 23, 2]
    for first in ([1, 11, 12, 2], [1, 11, 13, 2]):
        torch.testing.assert_close(logits(model, first, second)[1], logits(model, second)[0])


@pytest.mark.parametrize("short", [0, 1])
def test_a_short_sequence_beside_a_long_one_has_its_own_logits_and_gradients(short):
    model = tiny_model(tiny_config(windows=(4, 4))).requires_grad_()
    sequences = [list(range(10))]
    sequences.insert(short, [5, 6])
    together, alone = (
        (y, *torch.autograd.grad(y.square().mean(), list(model.parameters())))
        for y in (logits(model, *sequences)[short], logits(model, [5, 6])[0])
    )
    torch.testing.assert_close(together, alone)


def test_each_layer_has_its_own_window():
    model = tiny_model(tiny_config(windows=(None, 4, None, 4), dim=2, heads=1, kv_heads=1, head_dim=2))
    means = []
    for block in model.blocks:
        block.attention.query.weight.zero_()
        block.attention.value.weight.copy_(torch.eye(2))
        block.attention.output.weight.copy_(torch.eye(2))
        means.append(block.attention(torch.arange(10.0)[:, None].repeat(1, 2))[9, 0].item())
    assert means == pytest.approx([4.5, 7.5, 4.5, 7.5])


def test_dense_and_sparse_layers_mix_and_all_learn():
    layers = (LayerConfig(24, 1, 4), LayerConfig(16, 4, 8), LayerConfig(24, 1, 4), LayerConfig(8, 6))
    model = tiny_model(replace(tiny_config(gated=False, activation="gelu"), layers=layers)).requires_grad_()
    hidden, routings = model(Batch.of([range(20)]))
    assert [(len(routing.counts), routing.counts.sum()) for routing in routings] == [(4, 40), (6, 40)]
    model.logits(hidden).square().mean().backward()
    assert [name for name, parameter in model.named_parameters() if not parameter.grad.any()] == []


@pytest.mark.parametrize("rows", [[], [3], [0, 11, 12, 16]])
def test_asking_for_some_rows_gives_those_rows(rows):
    model, batch = tiny_model(), Batch.of([range(12), range(5)])
    some, _ = model(replace(batch, outputs=torch.tensor(rows, dtype=torch.int64)))
    torch.testing.assert_close(some, model(batch)[0][rows])
