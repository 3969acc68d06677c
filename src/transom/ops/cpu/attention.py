"""Attention over the pages in a window.

The rows of a task are some tokens of one sequence, times the query heads that share one key/value head, so each page
is read once for all of them. Each page gets its own softmax, against a whole power of two, and is then folded into a
running sum. Pages are summed within fixed segments, and then the segments, so a row's result is the same whether one
thread sums them all or, in decoding, each takes a segment.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from transom.ops.cpu import vector as v
from transom.ops.cpu.cache import (
    KEY_SCALES,
    NORM,
    PAGE,
    SCALES_BYTES,
    STEP_RUN,
    STRIP,
    STRIP_REGISTERS,
    STRIP_ROWS,
    VALUE_LOGS,
    VALUE_RECIPROCALS,
    WEIGHT_PEAK,
    Cache,
    Sequences,
    multiplies_pairs,
    part_at,
    rotate,
)
from transom.ops.cpu.compiler import Native, Rows, helper, kernel
from transom.ops.cpu.isa import LANES
from transom.ops.cpu.rowwise import row_at, total
from transom.ops.cpu.tiles import fetch
from transom.ops.cpu.tracing import Tile, side_by_side, traced

SEGMENT = 1024  # positions
TASK_ROWS = 64  # query rows in a task, unless one token has more
SHARED_ROWS, SHARED_SLOTS = 16, 256  # limits on the tasks that take one segment each
HIDDEN = -1e30  # the score of a key that is out of view
ITEM_BYTES = 64

# A row's running sums: their base-2 exponent; the factors for what they hold and for the page being added; the sum of
# weights, spread over a register; and the weighted values.
EXPONENT, KEEP, ADD, WEIGHTS, SUMS = 0, 4, 8, 64, 128
# A row's work space: its query's scale; the page's exponent; the first and last position in view; the page's scores,
# which become its weights; and the query.
QUERY_SCALE, PAGE_EXPONENT, FIRST_SEEN, LAST_SEEN, SCORES, QUERY = 0, 4, 8, 16, 64, 64 + 4 * PAGE


class Plan(NamedTuple):
    """An item is int64: first query, queries, first and last segment, the sinks' segment, first slot, slots, slot.

    The sinks count as one more segment, just before the window's first. Items that share queries have a slot each.
    """

    items: int
    counter: int  # the address of the number of items
    rows: int  # int64 [queries]: the token of each
    window: int
    sinks: int
    group: int  # query heads for each key/value head
    row_bytes: int  # of a row's running sums, and also of its work space
    shared: int  # running sums [slots, kv_heads, SHARED_ROWS]
    arrivals: int  # int64 [slots, kv_heads]: how many of a query's segments are done


@helper
def _item(plan: Plan, index: int, field: int) -> int:
    return v.read("int64", plan.items + index * ITEM_BYTES, field)


@kernel(int, Sequences, int, Plan)
def plan_attention(arguments: Any, task: int, scratch: int) -> None:
    """With fewer than `spread_below` queries, long views are shared out by segment."""
    query_count, sequences, spread_below, plan = arguments[0]
    queries, most = v.read("int64", query_count), max(1, TASK_ROWS // plan.group)
    first = items = slots = 0
    while first < queries:
        token, end = v.read("int64", plan.rows, first), first + 1
        owner = v.read("int64", sequences.owners, token)
        while (
            end < min(queries, first + most)
            and v.read("int64", sequences.owners, v.read("int64", plan.rows, end)) == owner
        ):
            end += 1
        before = max(0, v.read("int64", sequences.positions, token) - plan.window + 1) // SEGMENT - 1
        low = before if plan.sinks else before + 1
        high = v.read("int64", sequences.positions, v.read("int64", plan.rows, end - 1)) // SEGMENT
        parts = high - low + 1
        if queries >= spread_below or (end - first) * plan.group > SHARED_ROWS or slots + parts > SHARED_SLOTS:
            parts = 1
        for part in range(parts):
            fields = (first, end - first, low + part, high - (parts - 1 - part), before, slots, parts, part)
            for index, field in enumerate(fields):
                v.write("int64", plan.items + (items + part) * ITEM_BYTES, index, field)
        first, items, slots = end, items + parts, slots + (parts if parts > 1 else 0)
    v.write("int64", plan.counter, 0, items)


@cache
def add_page(precision: str) -> Native:
    """Add one page to the running sums of `rows` rows, while prefetching the next."""
    step_bytes = 2 * STRIP * v.BYTES[precision]

    def add(part: int, next_: int, start: int, rows: int, work: int, sums: int, steps: int, padded: int) -> None:
        stride, values = QUERY + 4 * padded, part + PAGE // STRIP * steps * step_bytes
        scales = values + padded // STRIP * (PAGE // 2) * step_bytes
        fetched = next_ + scales - part + SCALES_BYTES
        lines = -(-STEP_RUN * step_bytes // (64 * -(-rows // STRIP_ROWS)))
        fetch(fetched - SCALES_BYTES, SCALES_BYTES // 64, False)
        for row in range(0, rows, STRIP_ROWS):
            spaces, share = v.strided_rows(work + row * stride, stride, STRIP_ROWS), lines if next_ < fetched else 0
            for strip in range(PAGE // STRIP):
                products, keys = _no_products(precision), part + strip * steps * step_bytes
                for step in range(0, steps, STEP_RUN):
                    next_ = fetch(next_, share, False)
                    products = _add_steps(precision, products, spaces, QUERY, 2 * padded, keys, step)
                _store_scores(products, spaces, scales, 4 * STRIP * strip)
        for row in range(rows):
            space = work + row * stride
            first, last = v.read("int64", space + FIRST_SEEN) - start, v.read("int64", space + LAST_SEEN) - start
            if first > 0 or last < PAGE - 1:
                _hide(space, min(max(first, 0), PAGE), min(max(last, -1), PAGE))
            _find_exponent(space, sums + row * stride)
        for row in range(rows):
            _weigh(precision, work + row * stride, scales, sums + row * stride)
        for row in range(0, rows, STRIP_ROWS):
            spaces, share = v.strided_rows(work + row * stride, stride, STRIP_ROWS), lines if next_ < fetched else 0
            for strip in range(padded // STRIP):
                products, columns = _no_products(precision), values + strip * (PAGE // 2) * step_bytes
                for step in range(0, PAGE // 2, STEP_RUN):
                    next_ = fetch(next_, share, False)
                    products = _add_steps(precision, products, spaces, SCORES, 2 * PAGE, columns, step)
                _add_values(products, v.strided_rows(sums + row * stride, stride, STRIP_ROWS), 4 * STRIP * strip)

    return Native(add)


@traced
def _no_products(precision: str) -> Any:
    return v.zeros("int32" if multiplies_pairs(precision) else "float32", STRIP_ROWS, STRIP_REGISTERS)


@traced
def _add_steps(precision: str, sums: Any, spaces: Any, at: Any, apart: Any, strip: Any, first: Any) -> Any:
    row_bytes = STRIP * v.BYTES[precision]
    for step in range(STEP_RUN):
        left, right = spaces + 4 * first + (4 * step + at), strip + first * (2 * row_bytes) + 2 * row_bytes * step
        if multiplies_pairs(precision):
            sums = v.dot_words(sums, v.load(precision, right, STRIP_REGISTERS, 2), v.broadcast("int32", left))
            continue
        for second in (0, 1):
            columns = v.to_float(v.load(precision, right + row_bytes * second, STRIP_REGISTERS))
            sums = v.fma(columns, v.broadcast("float32", left + apart * second), sums)
    return sums


def _store_left(precision: str, first: Tile, second: Tile, target: Any, apart: Any) -> None:
    """The two halves of a query or of a page's weights, as `_add_steps` reads them."""
    if multiplies_pairs(precision):
        v.store("int32", target, v.word_pairs(*(v.as_ints(half + v.ROUNDER) for half in (first, second))))
    else:
        v.store("float32", target, first)
        v.store("float32", target + apart, second)


@traced
def _store_scores(products: Any, spaces: Any, scales: Any, at: Any) -> None:
    """Adding the logarithm of each value's scale makes the weights carry that scale."""
    key_scales, value_logs = (
        v.load("float32", scales + at + field, STRIP_REGISTERS) for field in (KEY_SCALES, VALUE_LOGS)
    )
    scores = v.to_float(products) * v.broadcast("float32", spaces + QUERY_SCALE)
    v.store("float32", spaces + (at + SCORES), v.fma(scores, key_scales, value_logs))


def _rescale(sums: Any, exponent: Tile) -> tuple[Tile, Tile]:
    """Raise a row's exponent to at least `exponent`. Return the exact factors for its sums and the new ones."""
    old = v.broadcast("float32", sums + EXPONENT)
    new = v.maximum(old, exponent)
    v.write("float32", sums + EXPONENT, 0, v.lane(new))
    keep, add = (v.power_of_two(v.maximum(gap, -127.0)) for gap in (old - new, exponent - new))
    return keep, add


@traced
def _hide(space: Any, first: Any, last: Any) -> None:
    slots = v.lane_numbers(PAGE // LANES)
    scores = v.load("float32", space + SCORES, PAGE // LANES)
    v.store("float32", space + SCORES, v.where((slots < first) | (slots > last), HIDDEN, scores))


@traced
def _find_exponent(space: Any, sums: Any) -> None:
    """Kept apart from `_weigh`: this is one long chain, and short loops let the CPU overlap many rows' chains."""
    exponent = v.ceiling(v.across(v.maximum, v.load("float32", space + SCORES, PAGE // LANES)))
    v.write("float32", space + PAGE_EXPONENT, 0, v.lane(v.maximum(exponent, HIDDEN / 2)))
    for at, factor in zip((KEEP, ADD), _rescale(sums, exponent), strict=True):
        v.write("float32", sums + at, 0, v.lane(factor))


@traced
def _weigh(precision: str, space: Any, scales: Any, sums: Any) -> None:
    exponent, added = v.broadcast("float32", space + PAGE_EXPONENT), v.zeros("float32")
    for at in range(0, 2 * PAGE, v.REGISTER):
        places = (at, at + 2 * PAGE)
        early, late = (v.exp2(v.load("float32", space + (SCORES + each)) - exponent, WEIGHT_PEAK) for each in places)
        _store_left(precision, early, late, space + (SCORES + at), 2 * PAGE)
        for place, weights in zip(places, (early, late), strict=True):
            added = v.fma(weights, v.load("float32", scales + (VALUE_RECIPROCALS + place)), added)
    kept = v.load("float32", sums + WEIGHTS) * v.broadcast("float32", sums + KEEP)
    v.store("float32", sums + WEIGHTS, v.fma(added, v.broadcast("float32", sums + ADD), kept))


@traced
def _add_values(products: Any, sums: Any, at: Any) -> None:
    kept = v.load("float32", sums + (at + SUMS), STRIP_REGISTERS) * v.broadcast("float32", sums + KEEP)
    v.store("float32", sums + (at + SUMS), v.fma(v.to_float(products), v.broadcast("float32", sums + ADD), kept))


@helper
def _clear(sums: int, rows: int, stride: int, padded_dim: int) -> None:
    for row in range(sums, sums + rows * stride, stride):
        v.write("float32", row + EXPONENT, 0, np.float32(HIDDEN))
        for at in range(WEIGHTS, SUMS + 4 * padded_dim, v.REGISTER):
            v.store("float32", row + at, v.zeros("float32"))


@helper
def _fold(whole: int, segment: int, rows: int, stride: int, padded_dim: int) -> None:
    for row in range(0, rows * stride, stride):
        factors = _fold_factors(whole + row, segment + row)
        for at in range(row + WEIGHTS, row + SUMS + 4 * padded_dim, v.REGISTER):
            _fold_register(factors, whole + at, segment + at)


@traced
def _fold_factors(whole: Any, segment: Any) -> Any:
    return side_by_side(_rescale(whole, v.broadcast("float32", segment + EXPONENT)))


@traced
def _fold_register(factors: Any, whole: Any, segment: Any) -> None:
    keep, add = factors.registers
    v.store("float32", whole, v.fma(v.load("float32", segment), add, v.load("float32", whole) * keep))


@traced
def _encode_query(precision: str, query: Any, apart: Any, factor: Any) -> None:
    _store_left(precision, v.load("float32", query) * factor, v.load("float32", query + apart) * factor, query, apart)


@traced
def _divide(source: Any, divisor: Any, target: Any) -> None:
    v.store("float32", target, v.load("float32", source) / divisor)


@cache
def attend(precision: str) -> Native:
    @kernel(Rows, Rows, Rows, float, Sequences, Cache, Plan, int, Rows)
    def attend_item(arguments: Any, task: int, scratch: int) -> None:
        queries, waves, sink_waves, scale, sequences, cache, plan, add, out = arguments[0]
        items = v.read("int64", plan.counter)
        head, item = task // items, items - 1 - task % items  # the longest first
        first_query, rows = _item(plan, item, 0), _item(plan, item, 1) * plan.group
        sink_segment, first_slot, slots = _item(plan, item, 4), _item(plan, item, 5), _item(plan, item, 6)
        sequence = v.read("int64", sequences.owners, v.read("int64", plan.rows, first_query))
        dim, padded, stride = cache.head_dim, cache.padded_dim, plan.row_bytes
        room = (rows + STRIP_ROWS) * stride  # tiles run past the last row
        work, whole, sums = scratch, scratch + room, scratch + 2 * room
        slot_bytes = cache.kv_heads * SHARED_ROWS * stride
        shared = plan.shared + first_slot * slot_bytes + head * SHARED_ROWS * stride
        if slots > 1:
            sums = shared + _item(plan, item, 7) * slot_bytes
        _clear(whole, rows, stride, padded)

        for segment in range(_item(plan, item, 2), _item(plan, item, 3) + 1):
            on_sinks = segment == sink_segment
            if segment == _item(plan, item, 2) or segment == sink_segment + 1:
                for row in range(rows):
                    query, space = first_query + row // plan.group, work + row * stride
                    token = v.read("int64", plan.rows, query)
                    position = v.read("int64", sequences.positions, token)
                    first = 0 if on_sinks else max(position - plan.window + 1, plan.sinks)
                    v.write("int64", space + FIRST_SEEN, 0, first)
                    v.write("int64", space + LAST_SEEN, 0, min(position, plan.sinks - 1) if on_sinks else position)
                    source = row_at(queries, query) + 4 * dim * (head * plan.group + row % plan.group)
                    turn = row_at(sink_waves if on_sinks else waves, token)
                    step = rotate(source, turn, dim // 2, space + QUERY, 2 * padded) / NORM + 1e-30
                    v.write("float32", space + QUERY_SCALE, 0, step * scale)
                    for at in range(0, 2 * dim, v.REGISTER):
                        _encode_query(precision, space + QUERY + at, 2 * padded, 1 / step)
            low, high = v.read("int64", work + FIRST_SEEN), v.read("int64", work + (rows - 1) * stride + LAST_SEEN)
            if not on_sinks:
                low, high = max(low, segment * SEGMENT), min(high, (segment + 1) * SEGMENT - 1)
            _clear(sums, rows, stride, padded)
            for page in range(low // PAGE, high // PAGE + 1 if low <= high else 0):
                part = part_at(cache, sequences, sequence, page, head)
                next_ = part_at(cache, sequences, sequence, min(page + 1, high // PAGE), head)
                v.invoke(add, part, next_, page * PAGE, rows, work, sums, cache.key_steps, padded)
            if slots == 1:
                _fold(whole, sums, rows, stride, padded)

        if slots > 1:  # the thread that ends a query's last segment sums them all
            arrivals = plan.arrivals + 8 * (first_slot * cache.kv_heads + head)
            if v.fetch_add(arrivals, 1) < slots - 1:
                return
            v.write("int64", arrivals, 0, 0)
            for slot in range(slots):
                _fold(whole, shared + slot * slot_bytes, rows, stride, padded)
        for row in range(rows):
            source = whole + row * stride
            target = row_at(out, first_query + row // plan.group) + 4 * dim * (head * plan.group + row % plan.group)
            weight = total(v.load("float32", source + WEIGHTS))
            for column in range(0, dim - LANES + 1, LANES):
                _divide(source + SUMS + 4 * column, weight, target + 4 * column)
            for column in range(dim - dim % LANES, dim):  # the next head is another task's
                v.write("float32", target, column, v.read("float32", source + SUMS, column) / weight)

    return attend_item
