"""A run's folder: whose it is, and the state from which the run resumes."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from torch import Tensor

from transom.checkpoint.adapter import ADAPTER_WEIGHTS
from transom.checkpoint.files import PARTIAL, LazyTensor, write_json, write_tensors, writing_to
from transom.checkpoint.hub import WEIGHTS
from transom.checkpoint.settings import Settings
from transom.checkpoint.stored import TensorFile
from transom.errors import TransomError
from transom.training.settings import ADJUSTABLE, TrainingSettings, flatten

FORMAT = 1
RUN, STATE, LOCK = "run.json", "state.safetensors", ".lock"
ELSEWHERE = "choose another --out"


class RunFolder:
    """All the state is one file, which a save replaces in one step. The model is written from it afterwards."""

    def __init__(self, path: str) -> None:
        self.path = Path(path).expanduser()
        self.run = self._read_run()

    @property
    def has_state(self) -> bool:
        return (self.path / STATE).exists()

    def settings_for(self, given: TrainingSettings, inputs: Mapping[str, Any]) -> TrainingSettings:
        """The settings to run with. A run that resumes keeps the defaults that it started with.

        `inputs` identifies what the run reads, by content.
        """
        settings = given.with_defaults()
        if self.run is None:
            return settings
        then, now = (dict(flatten(values)) for values in (self.run.section("settings").values, settings.model_dump()))
        named = {*map(str, self.run.entries("given").values.values()), *_named(given)}
        for key in sorted(named - ADJUSTABLE):
            if key in then and then[key] != now.get(key):
                raise self._taken(f"its {key} is {then[key]!r}, not {now.get(key)!r}")
        for key, value in inputs.items():
            if self.run.section("inputs").values.get(key) != value:
                raise self._taken(f"its {key} is different")
        for key in then.keys() & now.keys() - named - ADJUSTABLE:
            section, _, name = key.rpartition(".")
            setattr(getattr(settings, section) if section else settings, name, then[key])
        settings.steps = settings.steps or self.run.section("settings").whole("steps")
        return settings

    @contextmanager
    def locked(self) -> Iterator[None]:
        lock = FileLock(self.path / LOCK, blocking=False)
        with writing_to(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except Timeout:
                raise TransomError(f"another process is training in {self.path}; stop it, or {ELSEWHERE}") from None
        try:
            if self.run is None and self._read_run():
                raise self._taken("it began a moment ago")
            yield
        finally:
            lock.release()

    def describe(self, given: TrainingSettings, settings: TrainingSettings, **facts: Any) -> None:
        values = {"format": FORMAT, "settings": settings.model_dump(), "given": _named(given), **facts}
        write_json(self.path / RUN, values)

    def save(self, state: Mapping[str, Tensor], step: int) -> None:
        tensors = {name: LazyTensor.of(tensor) for name, tensor in state.items()}
        write_tensors(self.path / STATE, tensors, transom_format=str(FORMAT), step=str(step))

    def restore(self, state: Mapping[str, Tensor]) -> int:
        """Fill `state` from the last save, and return its step."""
        if not self.has_state:
            return 0
        file = TensorFile(self.path / STATE)
        step = file.metadata.get("step", "")
        if (
            file.metadata.get("transom_format") != str(FORMAT)
            or not step.isdecimal()
            or file.tensors.keys() != state.keys()
        ):
            raise TransomError(f"{file.path} is not this run's state, or is of a newer format; {ELSEWHERE}")
        for name, tensor in state.items():
            stored = file.tensors[name].checked(tuple(tensor.shape))
            tensor.copy_(stored.run(0, (1, *stored.shape)).read()[0])
        return int(step)

    def _read_run(self) -> Settings | None:
        with writing_to(self.path):
            names = os.listdir(self.path) if os.path.lexists(self.path) else []
        if RUN not in names:
            if others := sorted(set(names) - {LOCK, RUN + PARTIAL, ".DS_Store", "lost+found"}):
                raise TransomError(f"{self.path} already holds other files, such as {others[0]}; {ELSEWHERE}")
            return None
        run = Settings.read(self.path / RUN)
        run.require_format("format", FORMAT)
        if STATE not in names and {WEIGHTS, ADAPTER_WEIGHTS} & {*names}:
            raise TransomError(
                f"{self.path} holds a model but no {STATE}; to go on, give it as --model and {ELSEWHERE}"
            )
        return run

    def _taken(self, difference: str) -> TransomError:
        return TransomError(
            f"{self.path} holds another run: {difference}; repeat its command to resume it, or {ELSEWHERE}"
        )


def _named(given: TrainingSettings) -> list[str]:
    return sorted(key for key, _ in flatten(given.model_dump(exclude_unset=True)))
