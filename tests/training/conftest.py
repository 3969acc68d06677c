import random

import pytest
from hub_models import write_model

WORDS = "the a kettle river fox sings runs sleeps over under green quiet 猫 河流 唱歌".split()  # noqa: SIM905


@pytest.fixture(autouse=True)
def corpora_apart(tmp_path, monkeypatch):
    monkeypatch.setattr("transom.training.corpus.cache_folder", lambda: tmp_path / "cache")


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """Each word is followed by one of the next two, so there is something to learn."""
    rng, at, words = random.Random(0), 0, []
    for _ in range(3000):
        words.append(WORDS[at := (at + rng.choice((1, 2))) % len(WORDS)])
    path = tmp_path_factory.mktemp("corpus") / "corpus.txt"
    path.write_text("\n".join(" ".join(words[start : start + 10]) for start in range(0, 3000, 10)), encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def mixtral(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixtral")
    write_model(folder, tokenizer=True)
    return folder
