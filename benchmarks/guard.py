"""What the collapse guard does to expert load and perplexity: python benchmarks/guard.py corpus.txt

Trains a small model with no balance loss, so that its routers collapse, with and without the guard. Load is measured on
held-out text, routed as in inference. Further arguments are settings, as for --set.
"""

import math
import statistics
import sys
import tempfile

import torch

from transom.training import read_settings
from transom.training.loop import Run
from transom.training.settings import parse_override

SEEDS = (0, 1, 2)
SETTINGS = {
    "steps": 400,
    "batch_size": 8,
    "seq_len": 128,
    "learning_rate": 5e-3,
    "save_every": 400,
    "eval_every": 400,
    "sample_tokens": 0,
    "architecture": {"vocab_size": 1024, "dim": 64, "layers": 3, "hidden": 128, "experts": 8, "top_k": 2},
    "router.balance_loss": 0,
}


def measure(corpus: str, **settings: object) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as out:
        run = Run(read_settings(**SETTINGS | settings, data=corpus, out=out))
        last = run.train()
    with torch.no_grad():
        _, routings = run.model.eval()(run.validation.examples(range(len(run.validation))).batch)
    shares = torch.stack([routing.counts / routing.counts.sum() for routing in routings])  # [layers, experts]
    return {
        "load std": shares.std(1, correction=0).mean().item(),
        "dead experts": (shares * shares.shape[1] < run.settings.guard.dead).sum().item(),
        "perplexity": math.exp(last["validation_loss"]),
    }


def main(corpus: str, *overrides: str) -> None:
    print("| Guard | Seed | Load std | Dead experts | Perplexity |\n|---|---|---|---|---|")
    for enabled in (False, True):
        settings = dict(map(parse_override, overrides)) | {"guard.enabled": enabled}
        rows = {str(seed): [*measure(corpus, seed=seed, **settings).values()] for seed in SEEDS}
        rows["mean"] = [statistics.mean(column) for column in zip(*rows.values(), strict=True)]
        for seed, (spread, dead, perplexity) in rows.items():
            print(
                f"| {'on' if enabled else 'off'} | {seed} | {spread:.4f} | {dead:.3g} | {perplexity:.2f} |", flush=True
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
