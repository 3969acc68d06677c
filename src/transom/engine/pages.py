"""Which pages each request holds. No tensors: a page is only a number here."""

import sys
from array import array
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from hashlib import blake2b

from transom.engine.pool import Pool
from transom.engine.request import Request

REUSE_TOKENS = 8192  # the most that pages kept for reuse add to the cache's memory
QUESTION_TOKENS = 1024  # under a window, a prompt's prefixes can be reused if they end this close to its end
ANSWER_PAGES = 4


@dataclass(slots=True)
class Row:
    """One request's line of a `PageTable`: the sinks' pages, then those after the `skipped` ones."""

    pages: "array[int]"
    skipped: int = 0


class Group:
    """The pages of the layers that have one window. An index counts pages from the start of a sequence."""

    def __init__(self, window: int | None, sinks: int, page_size: int, pool: Pool) -> None:
        self.window, self.page_size, self.pool = window, page_size, pool
        self.sink_pages = 0 if window is None else -(-sinks // page_size)
        self.most_pages = pages_in_view(window, sinks, page_size)
        self.rows: dict[Request, Row] = {}

    def first_needed(self, index: int) -> int:
        """The first page after the sinks' that a query in page `index` can see."""
        if self.window is None:
            return 0
        return max(self.sink_pages, (index * self.page_size - self.window + 1) // self.page_size)

    def pages_for(self, tokens: int) -> int:
        """The fewest pages with which a sequence can reach this length."""
        return min(-(-tokens // self.page_size), self.most_pages)

    def pages_kept_for(self, prompt_tokens: int) -> int:
        """What a finished prompt leaves behind, with room for a short answer."""
        return min(prompt_tokens // self.page_size, self.most_pages + QUESTION_TOKENS // self.page_size) + ANSWER_PAGES

    def resumable(self, keys: list[bytes]) -> set[int]:
        """Each count of pages at which a sequence could start, because all that it would see there is published."""
        counts, missing = {0}, -1
        for index, key in enumerate(keys):
            if key not in self.pool.published:
                if self.window is None or index < self.sink_pages:
                    break
                missing = index
            if missing < self.first_needed(index + 1):
                counts.add(index + 1)
        return counts

    def resumed_row(self, keys: list[bytes], count: int) -> Row:
        first = self.first_needed(count)
        needed = keys[: min(self.sink_pages, count)] + keys[first:count]
        return Row(array("q", [self.pool.published[key] for key in needed]), first - self.sink_pages)

    def publish(self, request: Request, start: int, end: int) -> None:
        """Publish the pages in this range of indexes that the request still holds."""
        row = self.rows[request]
        for index in range(start, min(end, self.sink_pages)):
            self.pool.publish(row.pages[index], request.page_keys[index])
        for index in range(max(start, self.sink_pages + row.skipped), end):
            self.pool.publish(row.pages[index - row.skipped], request.page_keys[index])

    def slide(self, request: Request) -> None:
        row, start = self.rows[request], self.sink_pages
        end = self.first_needed(request.computed // self.page_size) - row.skipped
        for page in row.pages[start:end]:
            self.pool.release(page)
        del row.pages[start:end]
        row.skipped += end - start


def pages_in_view(window: int | None, sinks: int, page_size: int) -> int:
    """The most pages that the queries in one page can see."""
    return sys.maxsize if window is None else -(-sinks // page_size) + -(-(window - 1) // page_size) + 1


class Pages:
    """Every window's pages. `sizes` gives the number of pages for each window."""

    def __init__(
        self,
        sizes: Mapping[int | None, int],
        page_size: int,
        sinks: int = 0,
        reuse: bool = True,
        reuse_tokens: int = REUSE_TOKENS,
    ) -> None:
        self.page_size, self.reuse = page_size, reuse
        self._spare = reuse_tokens // page_size
        self._recent_prompts: deque[int] = deque(maxlen=0)  # their lengths
        self.groups = [Group(window, sinks, page_size, Pool(size, self._spare)) for window, size in sizes.items()]
        bounded = [group.pool.size * page_size for group in self.groups if group.pool.size < group.most_pages]
        self.capacity = min(bounded, default=sys.maxsize)  # the longest sequence that fits, alone

    def keep_prompts(self, count: int) -> None:
        """Let kept pages take as much as the last `count` prompts need, when that is more than `reuse_tokens`."""
        self._recent_prompts = deque(maxlen=count)

    def extend_keys(self, request: Request) -> None:
        """Name each full page by its tokens and the name of the page before, so that it stands for a whole prefix."""
        keys, size = request.page_keys, self.page_size
        for index in range(len(keys), len(request.tokens) // size if self.reuse else 0):
            tokens = request.tokens[index * size : (index + 1) * size].tobytes()
            keys.append(blake2b(tokens + (keys[-1] if keys else b""), digest_size=16).digest())

    def admit(self, request: Request) -> bool:
        """Start a request at its longest cached prefix, if its tokens fit beside those that others have to come."""
        keys = request.page_keys[: request.first_output // self.page_size]
        count = max(set.intersection(*(group.resumable(keys) for group in self.groups)))
        rows = [group.resumed_row(keys, count) for group in self.groups]
        for group, row in zip(self.groups, rows, strict=True):
            promised = sum(max(self._wants(group, other) - len(held.pages), 0) for other, held in group.rows.items())
            # Under a window, pages shared with another request are soon swapped for pages of its own.
            shared = sum(page in group.pool.users for page in row.pages) if group.window is None else 0
            if promised + self._wants(group, request) - shared > group.pool.available:
                return False
        for group, row in zip(self.groups, rows, strict=True):
            group.rows[request] = row
            for page in row.pages:
                group.pool.share(page)
        request.computed = count * self.page_size
        self._recent_prompts.append(request.prompt_tokens)
        for group in self.groups:
            group.pool.spare = max(self._spare, sum(map(group.pages_kept_for, self._recent_prompts)))
        return True

    def grow(self, request: Request, tokens: int) -> int:
        """Find pages for up to `tokens` more tokens, and return how many have a place."""
        for group in self.groups:
            row = group.rows[request]
            reach = (len(row.pages) + row.skipped + group.pool.available) * self.page_size
            tokens = min(tokens, reach - request.computed)
        for group in self.groups:
            row = group.rows[request]
            while (len(row.pages) + row.skipped) * self.page_size < request.computed + tokens:
                row.pages.append(group.pool.allocate())
        return tokens

    def advance(self, request: Request, computed: int) -> None:
        """Settle the tokens before `computed`: publish the pages that they fill, and free those that leave a window."""
        start, end = request.computed // self.page_size, computed // self.page_size
        request.computed = computed
        if start == end:
            return
        self.extend_keys(request)
        for group in self.groups:
            if self.reuse and group.window is None:
                group.publish(request, start, end)
            elif self.reuse:  # only the sinks and the prompt's last window: the rest would crowd those out
                first = group.first_needed((request.prompt_tokens - QUESTION_TOKENS) // self.page_size)
                group.publish(request, start, min(end, group.sink_pages))
                group.publish(request, max(start, first), min(end, request.prompt_tokens // self.page_size))
            group.slide(request)

    def release(self, request: Request) -> None:
        for group in self.groups:
            if self.reuse:
                group.publish(request, 0, request.computed // self.page_size)
            for page in reversed(group.rows.pop(request).pages):  # the tail is the first to be taken again
                group.pool.release(page)

    def _wants(self, group: Group, request: Request) -> int:
        """A page beyond the known tokens, so that a request is not admitted only to be preempted."""
        return group.pages_for(min(len(request.tokens) + self.page_size, request.limit))
