"""Run a model over a paged cache without the engine."""

import random

import torch

from transom.batch import Batch, PageTable


class Paged:
    """Sequences of up to `length` tokens, on shuffled pages. Pages that have left the window are left out of tables."""

    def __init__(self, model, ops, sequences, length, kv_precision="float32"):
        self.config, self.size = model.config, ops.page_size
        each = -(-length // self.size)
        numbers = random.Random(0).sample(range(sequences * each), sequences * each)
        self.pages = torch.tensor(numbers).view(sequences, each)
        self.cache = [ops.allocate_cache(spec, sequences * each, kv_precision) for spec in model.attention_specs]
        model.use(ops)
        self.step = ops.capture(lambda batch: [model.logits(model(batch, self.cache)[0])], sequences * length)

    def feed(self, pieces, outputs=None):
        """Pieces are (sequence, first position, tokens)."""
        batch = Batch.of([tokens for _, _, tokens in pieces])
        positions = torch.cat([first + torch.arange(len(tokens)) for _, first, tokens in pieces])
        outputs = torch.arange(len(positions)) if outputs is None else torch.tensor(outputs, dtype=torch.int64)
        tables = {window: self._table(window, pieces) for window in self.config.windows}
        return self.step(Batch(batch.tokens, positions, batch.starts, outputs, tables))[0].clone()

    def run(self, tokens, chunks, sequence=0):
        pieces, first = [], 0
        for chunk in torch.as_tensor(tokens).split(chunks):
            pieces.append(self.feed([(sequence, first, chunk)]))
            first += len(chunk)
        return torch.cat(pieces)

    def _table(self, window, pieces):
        sinks = 0 if window is None else -(-self.config.sinks // self.size)
        skipped = [0 if window is None else max((first - window + 1) // self.size - sinks, 0) for _, first, _ in pieces]
        rows = [
            torch.cat((self.pages[sequence, :sinks], self.pages[sequence, sinks:].roll(-skip)))
            for (sequence, _, _), skip in zip(pieces, skipped, strict=True)
        ]
        return PageTable(torch.stack(rows), torch.tensor(skipped))
