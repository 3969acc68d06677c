"""A run's tokenizer, as the files that its output folder will hold: copied from a model, or trained on the corpus."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

from transom.checkpoint.files import writing_to
from transom.checkpoint.folders import Folder
from transom.checkpoint.hub import text_files
from transom.checkpoint.settings import open_file
from transom.errors import TransomError
from transom.text import Tokenizer, load_tokenizer
from transom.training.records import Source

START, END = "<s>", "</s>"
SAMPLE_BYTES = 16 << 20  # of the corpus, spread over all of it; the trainer's memory grows with what it reads
# Chinese has no spaces, so its runs are cut short and kept apart from other letters. Digits stand alone.
WORDS = r"\p{Han}{1,8}| ?[\p{L}\p{M}&&\P{Han}]{1,32}|\p{N}| ?[^\s\p{L}\p{M}\p{N}]{1,16}|\s{1,32}(?!\S)|\s"
# For a tokenizer that has none. Only the end token closes a turn, so a user's text cannot.
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if tools or message.tool_calls %}{{ raise_exception('it has no format for tools') }}{% endif %}"
    "{{ message.role + ':\\n' + message.content + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"
)


def copy_files(folder: Folder) -> dict[str, bytes]:
    names = text_files(folder) + [name for name in ["tokenizer.model"] if (folder.path / name).is_file()]
    if "tokenizer.json" not in names:
        raise TransomError(f"{folder.name} has no tokenizer.json; copy the model's tokenizer files there")
    folder.fetch(names)
    load_tokenizer(folder.path)  # so that damage is reported under the files' own names
    files = {}
    for name in names:
        with open_file(folder.path / name) as file:
            files[name] = file.read()
    return files


def train_files(source: Source, vocab_size: int) -> dict[str, bytes]:
    """Byte-level BPE, so any text can be encoded."""
    pipeline = tokenizers.Tokenizer(models.BPE())
    pipeline.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    pipeline.decoder = decoders.ByteLevel()
    pipeline.post_processor = processors.TemplateProcessing(single=f"{START} $A", special_tokens=[(START, 0)])
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=2,
        special_tokens=[START, END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    pipeline.train_from_iterator(list(_sample(source)), trainer)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": START, "eos_token": END}
    return {"tokenizer.json": pipeline.to_str().encode(), "tokenizer_config.json": json.dumps(settings).encode()}


def tokenizer_from(files: Mapping[str, bytes]) -> Tokenizer:
    with TemporaryDirectory() as folder, writing_to(Path(folder)):
        for name, content in files.items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_bytes(content)
        return load_tokenizer(folder)


def _sample(source: Source) -> Iterator[str]:
    share, seen, taken = SAMPLE_BYTES / max(source.size, 1), 0, 0
    for record in source:
        text = record.text or "\n".join(_strings(record.messages))
        seen += (size := len(text.encode(errors="replace")))
        if taken <= share * seen and taken < 2 * SAMPLE_BYTES:  # a compressed file holds more than its size
            taken += size
            yield text[:SAMPLE_BYTES].encode(errors="replace").decode()


def _strings(messages: object) -> Iterator[str]:
    """Whatever looks like a turn's text. Encoding is where a malformed conversation is reported."""
    for message in messages if isinstance(messages, list) else ():
        if isinstance(message, Mapping) and isinstance(content := message.get("content"), str):
            yield content
