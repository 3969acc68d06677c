"""Page numbers: which are in use, which are free, and which are kept because a later prompt may want them."""

from collections import OrderedDict


class Pool:
    """Memory is touched on first use, so a new page is opened only when no old one will do.

    Kept pages add at most `spare` to the most pages that were ever in use at once. Past that, the oldest is taken.
    """

    def __init__(self, size: int, spare: int) -> None:
        self.size, self.spare = size, spare
        self.touched = 0  # pages from this number on have never been used
        self.peak = 0
        self.users: dict[int, int] = {}
        self.free: list[int] = []
        self.kept: OrderedDict[int, None] = OrderedDict()  # published and unused, oldest first
        self.published: dict[bytes, int] = {}
        self.keys: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return self.size - len(self.users)

    def allocate(self) -> int:
        self.peak = max(self.peak, len(self.users) + 1)
        if self.free:
            page = self.free.pop()
        elif self.touched < min(self.size, self.peak + self.spare):
            page, self.touched = self.touched, self.touched + 1
        else:
            page, _ = self.kept.popitem(last=False)
            del self.published[self.keys.pop(page)]
        self.users[page] = 1
        return page

    def publish(self, page: int, key: bytes) -> None:
        """Make a full page findable, unless another already holds the same."""
        if self.published.setdefault(key, page) == page:
            self.keys[page] = key

    def share(self, page: int) -> None:
        self.kept.pop(page, None)
        self.users[page] = self.users.get(page, 0) + 1

    def release(self, page: int) -> None:
        self.users[page] -= 1
        if not self.users[page]:
            del self.users[page]
            if page in self.keys:
                self.kept[page] = None
            else:
                self.free.append(page)
