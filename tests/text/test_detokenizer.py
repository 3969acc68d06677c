import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from text.samples import real_tokenizer

FOX = [3 + byte for byte in "猫🦊".encode()]  # byte tokens follow <unk>, <s> and </s>
quick = settings(max_examples=150, derandomize=True, deadline=None)


def pieces(tokenizer, prompt, ids, stop=()):
    detokenizer = tokenizer.detokenizer(prompt, stop)
    return [*map(detokenizer.push, ids), detokenizer.flush()]


def test_a_character_split_across_tokens_comes_whole():
    tokenizer = real_tokenizer("v1")
    assert pieces(tokenizer, [1], FOX) == ["", "", "猫", "", "", "", "🦊", ""]
    assert "".join(pieces(tokenizer, [1], FOX[:5])) == tokenizer.decode(FOX[:5]) == "猫\ufffd"


def test_a_prompt_may_end_inside_a_character():
    assert "".join(pieces(real_tokenizer("v1"), FOX[:6], FOX[6:])) == "🦊"


def test_a_completion_keeps_its_first_space_unless_it_starts_the_text():
    tokenizer = real_tokenizer("v1")
    ids = tokenizer.encode("is whistling", add_start=False)
    assert "".join(pieces(tokenizer, tokenizer.encode("The kettle"), ids)) == " is whistling"
    assert "".join(pieces(tokenizer, [1], ids)) == "is whistling"


@pytest.mark.parametrize("name", ["v1", "granite"])
@quick
@given(st.text(max_size=3), st.lists(st.integers(0, 400) | st.integers(0, 60_000), max_size=12))
def test_prompt_and_completion_together_are_the_decoding_of_all_ids(name, text, ids):
    tokenizer = real_tokenizer(name)
    prompt = tokenizer.encode(text)
    assert tokenizer.decode(prompt) + "".join(pieces(tokenizer, prompt, ids)) == tokenizer.decode(prompt + ids)


@quick
@given(st.text("ab猫 ", max_size=20), st.text("ab猫 ", min_size=1, max_size=4))
def test_text_ends_before_the_first_stop_string(text, stop):
    tokenizer = real_tokenizer("granite")
    detokenizer = tokenizer.detokenizer([], [stop, "never"])
    shown = "".join(map(detokenizer.push, tokenizer.encode(text))) + detokenizer.flush()
    assert (shown, detokenizer.stopped) == (text.partition(stop)[0], stop in text)


def test_only_the_possible_start_of_a_stop_string_is_held_back():
    tokenizer = real_tokenizer("granite")
    assert pieces(tokenizer, [], tokenizer.encode("one two three"), ["two four"]) == ["one", " ", "two three", ""]
