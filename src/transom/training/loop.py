"""A run from start to end: prepare, then step, evaluate and save until done or asked to stop."""

import hashlib
import math
import signal
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch

from transom.checkpoint import Checkpoint, open_checkpoint
from transom.checkpoint.adapter import AdaptedCheckpoint, write_adapter
from transom.checkpoint.files import write_bytes
from transom.checkpoint.folders import Folder, find_folder
from transom.checkpoint.hub_writer import write_hub
from transom.errors import TransomError
from transom.host import usable_cores
from transom.ops.reference import IGNORED
from transom.ops.training import compute_precision
from transom.training import vocabulary
from transom.training.corpus import Examples, Rows, tokenise
from transom.training.folder import RunFolder
from transom.training.learner import DivergedError, Learner
from transom.training.metrics import Log, Row, note
from transom.training.models import build_model, rows_per_part, sample
from transom.training.records import Source
from transom.training.settings import TrainingSettings

NEW_MODEL_STEPS, FEWEST_TUNING_STEPS = 500, 20


def train(settings: TrainingSettings) -> Row:
    """Train, or resume, until the last step is saved. Return that step's metrics."""
    return Run(settings).train()


class Run:
    """Making one checks the settings and the data, and writes nothing into the run's folder."""

    def __init__(self, given: TrainingSettings) -> None:
        self.given, self.folder = given, RunFolder(given.out)
        source = Source(given.data, given.column, given.encoding)
        held_out = Source(given.validation_data, given.column, given.encoding) if given.validation_data else None
        self.base = base = open_checkpoint(given.model) if given.model else None
        if given.lora.rank and isinstance(base, AdaptedCheckpoint):
            raise TransomError(f"{base.name} is itself an adapter; give its base as --model, or tune it in full")
        self.inputs = {
            "data": source.fingerprint,
            "validation data": held_out and held_out.fingerprint,
            "base model": base and _identity(base),
        }
        self.settings = settings = self.folder.settings_for(given, self.inputs)
        if settings.precision == "auto":
            settings.precision = compute_precision(settings.device)  # type: ignore[assignment]
        torch.set_num_threads(settings.threads or usable_cores())
        config = base.config if base else settings.model_config_for(settings.architecture.vocab_size)
        if config.max_tokens and settings.seq_len > config.max_tokens:
            raise TransomError(f"{given.model} takes at most {config.max_tokens:,} tokens at once; lower --seq-len")

        self._choose_tokenizer(source)
        if base is None:
            config = settings.model_config_for(self.tokenizer.vocab_size)
        self.rows, self.validation = self._load_data(source, held_out, config.vocab_size)
        one_pass = max(math.ceil(len(self.rows) / settings.batch_size), FEWEST_TUNING_STEPS)
        self.steps = settings.steps = settings.steps or (one_pass if base else NEW_MODEL_STEPS)
        self.part_rows = rows_per_part(settings, config)
        self.model = build_model(settings, config, base)
        self.learner = Learner(self.model, settings)

    def train(self) -> Row:
        settings, learner = self.settings, self.learner
        with self.folder.locked(), _deferred_signals() as received:
            log = self._begin()
            saved = learner.steps_done
            try:
                while learner.steps_done < self.steps and not received:
                    log.write(self.step())
                    if learner.steps_done % settings.save_every == 0 or learner.steps_done == self.steps:
                        saved = self._save(log)
                if saved < learner.steps_done:
                    saved = self._save(log)
            except DivergedError as error:
                kept = f"{self.folder.path} keeps step {saved}" if saved else "nothing was saved"
                raise TransomError(
                    f"{error}, so training stopped and {kept}; lower --learning-rate, with a new --out"
                ) from None
            if saved < self.steps:
                note(f"Stopped and saved at step {saved}; the same command resumes.")
        return log.last

    def step(self) -> Row:
        settings, learner, started = self.settings, self.learner, time.perf_counter()
        rows = self.rows.shuffled(learner.steps_done * settings.batch_size, settings.batch_size, settings.seed)
        parts = list(self._parts(self.rows, rows))
        row = learner.step(parts)
        tokens = sum(len(part.targets) for part in parts)
        row |= {"tokens": tokens, "tokens_per_second": tokens / (time.perf_counter() - started)}
        row["epoch"] = learner.steps_done * settings.batch_size / len(self.rows)
        if learner.steps_done % settings.eval_every == 0 or learner.steps_done == self.steps:
            if len(self.validation):
                row["validation_loss"] = self.validation_loss()
            if settings.sample_tokens:
                row["sample"] = self._sample()
        return row

    def validation_loss(self) -> float:
        loss = self.learner.evaluate(self._parts(self.validation, range(len(self.validation))))
        if not math.isfinite(loss):
            raise DivergedError(f"the validation loss is not finite after step {self.learner.steps_done}")
        return loss

    def _choose_tokenizer(self, source: Source) -> None:
        settings, base = self.settings, self.base
        if self.folder.has_state:
            files = vocabulary.copy_files(Folder(settings.out, self.folder.path))
        elif base:
            files = vocabulary.copy_files(Folder(base.name, base.path))
        elif settings.tokenizer:
            files = vocabulary.copy_files(find_folder(settings.tokenizer))
        else:
            files = vocabulary.train_files(source, settings.architecture.vocab_size)
        tokenizer = vocabulary.tokenizer_from(files)
        if not tokenizer.has_chat_format and source.has_chats():
            files["chat_template.jinja"] = vocabulary.CHAT_TEMPLATE.encode()
            tokenizer = vocabulary.tokenizer_from(files)
        self.tokenizer, self.tokenizer_files = tokenizer, files
        own_ends = base.end_tokens if base else frozenset()
        self.end = min(own_ends, default=None) if tokenizer.end_token is None else tokenizer.end_token
        self.end_tokens = own_ends if self.end is None else own_ends | {self.end}

    def _load_data(self, source: Source, held_out: Source | None, vocab_size: int) -> tuple[Rows, Rows]:
        settings = self.settings

        def rows_of(source: Source) -> Rows:
            rows = Rows.cut(tokenise(source, self.tokenizer, self.tokenizer_files, self.end), settings.seq_len)
            if not len(rows):
                raise TransomError(f"{source.name} has no token to predict; give more text")
            if self.tokenizer.vocab_size > vocab_size and rows.largest_id() >= vocab_size:
                raise TransomError(
                    f"{source.name} has tokens beyond the model's {vocab_size:,}; its tokenizer does not fit it"
                )
            return rows

        rows, most = rows_of(source), math.ceil(settings.validation_tokens / settings.seq_len)
        if count := rows.cut_conversations:
            note(f"{count:,} of {len(rows):,} rows begin inside a conversation; a longer --seq-len would keep it whole")
        if held_out:
            return rows, rows_of(held_out).split(most)[1]
        training, validation = rows.split(min(math.ceil(settings.validation * len(rows)), most))
        if not len(training):
            raise TransomError(
                f"{source.name} is too small: its {rows.token_count:,} tokens leave no row of {settings.seq_len} to "
                "train on beside the validation split; give more text, lower --seq-len, or use --set validation=0"
            )
        return training, validation

    def _parts(self, rows: Rows, chosen: Iterable[int]) -> Iterator[Examples]:
        numbers = iter(chosen)
        while part := list(islice(numbers, self.part_rows)):
            yield rows.examples(part, self.settings.device)

    def _begin(self) -> Log:
        folder, settings = self.folder, self.settings
        done = self.learner.steps_done = folder.restore(self.learner.state())
        if done > self.steps:
            raise TransomError(f"{folder.path} is already at step {done}; raise --steps, or choose another --out")
        folder.describe(self.given, settings, inputs=self.inputs, sparse_layers=list(self.model.routers))
        if done:
            self._export()  # the last save may have been cut short between the state and the model
            note(
                f"Resuming after step {done}"
                if done < self.steps
                else f"All {done} steps are done; raise --steps to go on"
            )
        else:
            for name, content in self.tokenizer_files.items():
                write_bytes(folder.path / name, content)
        trained = sum(weight.numel() for weight in self.learner.parameters.values())
        note(
            f"Training {trained:,} parameters in {settings.precision} on {self.rows.token_count:,} tokens, "
            f"with {self.validation.token_count:,} held out and a vocabulary of {self.model.config.vocab_size:,}"
        )
        if self.base and not done and len(self.validation):
            note(f"validation {self.validation_loss():.3f} before tuning")
        return Log(folder.path, done, self.steps, list(self.model.routers))

    def _save(self, log: Log) -> int:
        learner = self.learner
        if not learner.is_sound(self.rows.examples([0], self.settings.device)):
            raise DivergedError(f"the model is not finite after step {learner.steps_done}")
        log.sync()
        self.folder.save(learner.state(), learner.steps_done)
        self._export()
        return learner.steps_done

    def _export(self) -> None:
        base, lora, weights = self.base, self.settings.lora, self.model.state_dict()
        if base and lora.rank:
            write_adapter(self.folder.path, base, weights, lora.rank, lora.alpha or lora.rank)
            return
        write_hub(
            self.folder.path,
            self.model.config,
            lambda name, part: weights[name][part],
            model_type=base.model_type if base else None,
            start_token=next(iter(self.tokenizer.encode("")), None),
            end_tokens=self.end_tokens,
            sampling_defaults=base.sampling_defaults if base else None,
        )

    def _sample(self) -> str:
        """By default, it continues a held-out text's first words, or answers a held-out conversation."""
        settings = self.settings
        if settings.sample_prompt:
            prompt = self.tokenizer.encode(settings.sample_prompt)
        else:
            batch, targets = (self.validation if len(self.validation) else self.rows).examples([0])
            first = int((targets != IGNORED).int().argmax())
            prompt = batch.tokens[
                first - batch.positions[first] : max(first + 1, min(8, int(batch.starts[1])))
            ].tolist()
        new = sample(self.model, prompt, settings.sample_tokens, self.end_tokens, settings.seed)
        return self.tokenizer.decode(prompt[-32:] + new)


def _identity(base: Checkpoint) -> str:
    """Of a few of a model's weights. Unlike its fingerprint, this survives a copy to another disk."""
    names = ("norm.weight", "embedding.weight", "blocks.0.attention.value.weight")
    return hashlib.sha256(b"".join(base.read(name, slice(64)).float().numpy().tobytes() for name in names)).hexdigest()


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """List Ctrl-C and SIGTERM, and let them act only at the end. A second Ctrl-C acts at once."""
    received: list[int] = []

    def receive(number: int, _: Any) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, receive) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if received:
        signal.raise_signal(received[0])
