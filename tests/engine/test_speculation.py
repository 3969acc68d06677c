import random
from array import array

from transom.engine.request import Request
from transom.engine.speculation import Lookup, Speculator


def speed_up(prompt, output, cost):
    """Write `output` on a machine where a step of n tokens takes cost(n), and compare with plain decoding."""
    speculator, request = Speculator(), Request(array("i", prompt), len(prompt) + len(output))
    seconds = 0
    while (done := request.output_tokens) < len(output):
        draft = speculator.draft([request], 256).get(request, [])
        assert done + len(draft) < len(output)
        accepted = next((i for i, token in enumerate(draft) if token != output[done + i]), len(draft))
        request.tokens.extend(output[done : done + accepted + 1])
        speculator.observe(1, 1 + len(draft), cost(1 + len(draft)))
        seconds += cost(1 + len(draft))
    return len(output) / seconds


def sparse_cost(tokens):
    return tokens**0.53  # eight tokens cost three


def words(count, seed):
    return random.Random(seed).choices(range(5000), [1 / (rank + 1) for rank in range(5000)], k=count)


PASSAGE = words(600, 0)
EDITED = [7777 if index % 60 == 59 else token for index, token in enumerate(PASSAGE)]


def test_editing_a_passage_is_drafted_at_length():
    assert speed_up(words(50_000, 1) + PASSAGE + words(20, 2), EDITED, sparse_cost) > 2


def test_chance_repeats_are_not_worth_drafting():
    assert speed_up(words(2000, 1), words(1000, 2), sparse_cost) > 0.98


def test_drafts_shrink_on_a_machine_where_they_cost_as_much_as_steps():
    rough = [7777 if index % 9 == 8 else token for index, token in enumerate(PASSAGE)]
    assert speed_up(PASSAGE, rough * 3, cost=lambda tokens: tokens) > 0.9


def test_a_match_is_taken_up_one_token_after_an_edit():
    lookup = Lookup(tokens := array("i", [*range(10, 30), *range(10, 16)]))
    tokens.extend([99, 98, 17])
    lookup.catch_up()
    assert lookup.draft(3) == [18, 19, 20]


def test_a_draft_continues_the_longer_match_and_repeats_a_cycle():
    assert Lookup(array("i", [1, 2, 3, 4, 50, 51, 9, 3, 4, 60, 1, 2, 3, 4])).draft(2) == [50, 51]
    assert Lookup(array("i", [7, 8, 9, 7, 8])).draft(7) == [9, 7, 8, 9, 7, 8, 9]
    assert Lookup(array("i", [7])).chances(5) == []
