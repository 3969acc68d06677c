"""Whole models on the Numba kernels, against the reference operations."""

import copy
import os
import random
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from paged import Paged
from tiny import tiny_config, tiny_model

from transom.batch import Batch
from transom.config import RopeScaling
from transom.nn import Linear
from transom.ops import Ops
from transom.ops.cpu import CpuOps
from transom.ops.cpu.packing import pack

OPS = CpuOps(2)
CONFIGS = {
    "mixed windows": tiny_config(windows=(70, None)),
    "window of one": tiny_config(windows=(1,)),
    "sinks": tiny_config(windows=(30, 100), sinks=3),
    "sinks over two pages": tiny_config(windows=(5,), sinks=70),
    "dense with biases": tiny_config(experts=1, attention_bias=True, mlp_bias=True, tied_embeddings=True),
    "awkward widths": tiny_config(dim=131, hidden=257, heads=6, kv_heads=2, head_dim=10, experts=5, top_k=3),
    "wide heads": tiny_config(heads=3, kv_heads=3, head_dim=160),
    "many heads to a key": tiny_config(heads=70, kv_heads=1, head_dim=2),
    "plain gelu": tiny_config(gated=False, activation="gelu", renormalise=False, mlp_bias=True),
    "gated tanh gelu": tiny_config(activation="gelu_tanh"),
    "head norms": tiny_config(qk_norm="head", head_dim=6, rope_scaling=RopeScaling("yarn", 4.0, 32)),
    "projection norms": tiny_config(qk_norm="projection", clip_qkv=0.8),
    "multipliers": tiny_config(embedding_scale=12, attention_scale=0.1, residual_scale=0.22, logit_scale=1 / 6),
}


def random_tokens(length, seed=0):
    return torch.randint(101, (length,), generator=torch.Generator().manual_seed(seed))


def uncached(model, tokens):
    return model.use(Ops()).logits(model(Batch.of([tokens]))[0])


def packed_pair(config, precision):
    """A model in a packed format, and the float32 model that it stands for."""
    model = tiny_model(config)
    twin = copy.deepcopy(model)
    for name, module in model.named_modules():
        if isinstance(module, Linear) and name != "embedding" and precision != "float32":
            weight = module.weight
            del module.weight
            module.weight = pack(weight, precision, OPS.team)
            rounded = weight.bfloat16() if precision == "bfloat16" else module.weight.dense().view(weight.shape)
            twin.get_submodule(name).weight.copy_(rounded)
    return model, twin


@pytest.mark.parametrize("name", CONFIGS)
def test_float32_equals_the_reference_in_any_chunks(name):
    model, tokens = tiny_model(CONFIGS[name]), random_tokens(200)
    expected = uncached(model, tokens)
    for ops in (OPS, Ops()):
        logits = Paged(model, ops, 1, 200).run(tokens, [63, 1, 1, 100, 2, 33])
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("precision", "kv_precision", "tolerance"),
    [("bfloat16", "int16", 1e-3), ("int8", "int16", 0.05), ("int4", "int8", 0.05)],
)
def test_each_precision_gives_its_rounded_weights_logits(precision, kv_precision, tolerance):
    # Every expert is chosen, so that no route can flip.
    model, twin = packed_pair(replace(CONFIGS["awkward widths"], top_k=5), precision)
    tokens = random_tokens(150)
    expected = uncached(twin, tokens)
    logits = Paged(model, OPS, 1, 150, kv_precision).run(tokens, [140, 1, 2, 7])
    assert ((logits - expected).norm(dim=1) / expected.norm(dim=1)).mean() < tolerance


@pytest.mark.parametrize(("precision", "kv_precision"), [("float32", "float32"), ("int8", "int16"), ("int4", "int8")])
def test_a_row_has_the_same_bits_in_any_batch_on_any_threads(precision, kv_precision):
    length = 2200  # three segments, which a lone query shares out among threads
    model, _ = packed_pair(tiny_config(windows=(1100, None), sinks=2), precision)
    texts = [random_tokens(length, seed) for seed in range(3)]
    whole = Paged(model, CpuOps(1), 1, length, kv_precision).run(texts[0], length)
    paged, done, rng = Paged(model, CpuOps(5), 3, length, kv_precision), [0, 0, 0], random.Random(1)
    while done[0] < length:
        sizes = {s: rng.choice([1, 1, 1, 2, 5, 64, 300]) for s in rng.sample(range(3), rng.randint(1, 3))}
        pieces = [(s, done[s], texts[s][done[s] : done[s] + size]) for s, size in sizes.items() if done[s] < length]
        places = [(s, first + offset) for s, first, tokens in pieces for offset in range(len(tokens))]
        if pieces:
            outputs = sorted(rng.sample(range(len(places)), rng.randint(0, min(len(places), 9))))
            for row, logits in zip(outputs, paged.feed(pieces, outputs), strict=True):
                assert places[row][0] != 0 or torch.equal(logits, whole[places[row][1]])
        for sequence, _, tokens in pieces:
            done[sequence] += len(tokens)


def test_sixty_four_threads_give_one_threads_result():
    model, tokens = tiny_model(CONFIGS["awkward widths"]), random_tokens(100)
    one, many = (Paged(model, CpuOps(threads), 1, 100).run(tokens, [98, 1, 1]) for threads in (1, 64))
    assert torch.equal(one, many)


def test_threads_work_after_a_fork_and_after_the_main_thread_ends():
    script = """
import os, threading
from paged import Paged
from tiny import tiny_model
from transom.ops.cpu import CpuOps
paged = Paged(tiny_model(), CpuOps(3), 1, 64)
paged.run([1, 2, 3], 3)
if os.fork() == 0:
    started, start = [], threading.Thread.start
    threading.Thread.start = lambda thread: started.append(start(thread))
    paged.run([1, 2, 3], 3)
    print(len(started), flush=True)
    os._exit(0)
os.wait()
threading.Thread(target=lambda: (threading.main_thread().join(), print(len(paged.run([1, 2, 3], 3))))).start()
"""
    path = os.pathsep.join(sys.path)
    result = subprocess.run([sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": path}, capture_output=True)
    assert (result.returncode, result.stdout.split()) == (0, [b"2", b"3"]), result.stderr


@pytest.mark.parametrize("kv_precision", ["float32", "int16", "int8"])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_sequence_that_overflows_shows_it_and_spoils_no_page(kv_precision, poison):
    model, tokens = tiny_model(), random_tokens(20) % 100
    model.embedding.weight[100] = poison
    paged = Paged(model, OPS, 1, 64, kv_precision)
    clean = paged.run(tokens, 20)
    assert paged.run([1, 100] + [2] * 62, 64)[1:].isnan().all()
    assert torch.equal(paged.run(tokens, 20), clean)


def test_positions_past_a_million_keep_their_angles():
    model, tokens = tiny_model(tiny_config(windows=(4,))), random_tokens(40)
    near = Paged(model, OPS, 1, 64).feed([(0, 0, tokens)])
    far = Paged(model, OPS, 1, 64).feed([(0, 64 * 20_000 + 8, tokens)])
    torch.testing.assert_close(far[4:], near[4:], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("token", [-1, 101])
def test_a_token_outside_the_table_is_never_read(token):
    with pytest.raises(IndexError):
        Paged(tiny_model(), OPS, 1, 64).run([token], 1)
