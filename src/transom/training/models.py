"""The model that a run trains: new, loaded to be tuned in full, or frozen under adapters."""

import math
from dataclasses import replace
from functools import partial

import torch
from torch.utils.checkpoint import checkpoint as recompute

from transom import ops
from transom.batch import Batch, PageTable
from transom.checkpoint import Checkpoint, load_model
from transom.checkpoint.names import parameter_shapes
from transom.config import ModelConfig
from transom.errors import TransomError
from transom.host import usable_memory
from transom.nn import Linear, LoRA, Model
from transom.ops.training import TrainingOps
from transom.training.settings import LoRASettings, TrainingSettings

TRAINED_BYTES = 16  # for each parameter: its value, its gradient and Adam's two moments
ACTIVATION_BYTES = 4 << 30  # what one part of a batch aims to stay within


def build_model(settings: TrainingSettings, config: ModelConfig, base: Checkpoint | None) -> Model:
    _require_memory(settings, config)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(settings.seed)
        if base is None:
            model = Model(config)
        elif settings.lora.rank:
            precision = settings.precision if settings.lora.base == "auto" else settings.lora.base
            kernels = "numba" if precision in ("int8", "int4") else "reference"
            model = load_model(base, ops.select(kernels, threads=settings.threads), precision)
            add_adapters(model, settings.lora)
        else:
            model = load_model(base, ops.Ops(), "float32").requires_grad_()
    if settings.router.bias_rate and not model.config.selection_bias:
        model.config = replace(model.config, selection_bias=True)
        for router in model.routers.values():
            router.bias = torch.zeros(len(router.weight))
    if settings.checkpointing:
        for block in model.blocks:
            block.forward = partial(recompute, block.forward, use_reentrant=False)  # type: ignore[method-assign]
    return model.to(settings.device).use(TrainingOps(settings.device))


def add_adapters(model: Model, settings: LoRASettings) -> None:
    matrices = {name: module for name, module in model.named_modules() if isinstance(module, Linear)}
    for target in settings.targets:
        matches = [module for name, module in matrices.items() if target in name.split(".")[2:]]
        if not matches:
            raise TransomError(f"lora.targets has {target!r}, and this model has no such matrix; remove it")
        for module in matches:
            module.lora = module.lora or LoRA(*module.shape, rank=settings.rank, alpha=settings.alpha or settings.rank)


def rows_per_part(settings: TrainingSettings, config: ModelConfig) -> int:
    """It follows from the model and not from the machine, so that a run is the same everywhere."""
    fitting = max(ACTIVATION_BYTES // _row_bytes(config, settings.seq_len, checkpointing=False), 1)
    return settings.micro_batch_size or math.ceil(settings.batch_size / math.ceil(settings.batch_size / fitting))


@torch.no_grad()
def sample(model: Model, prompt: list[int], count: int, end_tokens: frozenset[int], seed: int) -> list[int]:
    """Continue `prompt` at temperature 0.8."""
    device, generator, tokens = model.ops.device, torch.Generator().manual_seed(seed), list(prompt)
    pages = math.ceil((len(prompt) + count) / model.ops.page_size)
    cache = [model.ops.allocate_cache(spec, pages, "float32") for spec in model.attention_specs]
    table = PageTable(torch.arange(pages, device=device)[None], torch.zeros(1, dtype=torch.int64, device=device))
    tables, done = dict.fromkeys(model.config.windows, table), 0
    model.eval()
    for _ in range(count):
        batch = Batch.of([tokens[done:]], device)
        hidden, _ = model(replace(batch, positions=batch.positions + done, tables=tables), cache)
        chances = (model.logits(hidden[-1:])[0].float().cpu() / 0.8).softmax(-1)
        if not chances.isfinite().all() or (token := int(chances.multinomial(1, generator=generator))) in end_tokens:
            break
        done, tokens = len(tokens), [*tokens, token]
    return tokens[len(prompt) :]


def _row_bytes(config: ModelConfig, seq_len: int, checkpointing: bool) -> int:
    """Roughly what the backward pass keeps of one row."""
    visits = (1 if layer.experts == 1 else config.top_k + config.shared_experts for layer in config.layers)
    widths = [8 * config.dim + 2 * count * layer.hidden for count, layer in zip(visits, config.layers, strict=True)]
    return 4 * seq_len * (max(widths) + len(widths) * config.dim if checkpointing else sum(widths))


def _require_memory(settings: TrainingSettings, config: ModelConfig) -> None:
    count = sum(map(math.prod, parameter_shapes(config).values()))
    weights = 0 if settings.lora.rank else TRAINED_BYTES * count  # loading checks a frozen model
    rows = min(rows_per_part(settings, config), settings.batch_size)
    activations, memory = rows * _row_bytes(config, settings.seq_len, settings.checkpointing), usable_memory()
    if weights + activations > memory:
        remedy = "use --lora-rank 16" if settings.model else "make the architecture smaller"
        if activations > weights:
            remedy = "lower --seq-len or micro_batch_size, or use --set checkpointing=true"
        raise TransomError(
            f"training {count:,} parameters needs about {(weights + activations) / 2**30:,.1f} GiB, "
            f"and this process may use {memory / 2**30:.1f} GiB; {remedy}"
        )
