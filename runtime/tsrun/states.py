"""The books of recurrent state, which takes pages from the same pool as keys and values.

A state cannot be wound back, so a prompt resumes only where a snapshot was saved. A snapshot is a chain of nodes in the
prefix tree, below the last full page before it, and is evicted like them. The first node's key is `(~n, *tokens)`, with
the n tokens that follow that page.
"""

from bisect import bisect_left

from tsrun.pages import Key, Lease, Node, PagePool

LINK: Key = (-1,)
# Snapshots this far before a prompt's end. The nearest is ahead of what a chat template rewrites in the next turn, such
# as the opening of a think block; the others serve a new question about the same text.
NEAREST, FURTHER = 8, (128, 2048)
LEAST_SHARED = 32  # tokens that a prompt must have shared in vain, for the place where it diverged to get a snapshot


class StatePool(PagePool):
    def __init__(self, page_tokens: int, capacity: int, most_idle: int, host_slots: int, state_pages: int) -> None:
        self.state_pages, self.copies = state_pages, []
        # Attention weights the unused part of a page by zero, and a state's bits may read as NaN.
        self._soiled: set[int] = set()
        super().__init__(page_tokens, capacity, most_idle, host_slots)

    def reset(self) -> None:
        self._soiled.update(page for source, page in self.copies if source is None)
        super().reset()

    def lease(self, tokens: list[int], spare: int, reuse: bool) -> tuple[Lease, int] | None:
        size, (nodes, shared, _) = self.page_tokens, self._match(tokens[:-1] if reuse else [])
        matched = len(nodes) * size + shared
        start, snapshot = self._latest(nodes, tokens, matched)
        copied = bool(start % size) + sum(node.page >= 0 for node in snapshot)
        if self._needed(nodes[: start // size], tokens) + self.state_pages + copied + spare > self.available:
            if spare or self.pages_for(len(tokens)) + self.state_pages > self.available:
                return None
            start, snapshot = 0, []  # nothing runs that could make room for the copy
        for node in snapshot:
            self._hold(node)
        lease = self._grant(tokens, *self._match(tokens[:start]))
        self.copies += zip((node.page for node in snapshot), lease.state, strict=False)
        for node in reversed(snapshot):
            self._let_go(node)
        if reuse:
            places = {len(tokens) - back for back in FURTHER if len(tokens) - start >= 2 * back}
            places |= {matched} if start + LEAST_SHARED <= matched < len(tokens) - 2 * NEAREST else set()
            lease.wanted = sorted(places | {len(tokens) - NEAREST})
        return lease, start

    def _latest(self, nodes: list[Node], tokens: list[int], limit: int) -> tuple[int, list[Node]]:
        """The last complete snapshot along `tokens` up to `limit`, and its position."""
        for depth, parent in reversed(list(enumerate([self._root, *nodes]))):
            start = depth * self.page_tokens
            for key in parent.keys[: bisect_left(parent.keys, (0,))]:  # the longest first
                if (end := start + ~key[0]) <= limit and key[1:] == tuple(tokens[start:end]):
                    chain = [parent.children[key]]
                    while link := chain[-1].children.get(LINK):
                        chain.append(link)
                    if len(chain) == self.state_pages:
                        return end, chain
        return 0, []

    def _take_state(self) -> list[int]:
        self._soiled.update(pages := [self._take() for _ in range(self.state_pages)])
        return pages

    def grow(self, lease: Lease, tokens: int) -> bool:
        if not lease.state:
            if self.state_pages > self.available:
                return False
            lease.state = self._take_state()
        count = len(lease.pages)
        grown = super().grow(lease, tokens)
        for page in self._soiled.intersection(lease.pages[count:]):
            self._soiled.remove(page)
            self.copies.append((None, page))
        return grown

    def save(self, lease: Lease, start: int, end: int, spare: int) -> None:
        """Finds pages for the wanted snapshots that a step from `start` to `end` passes, as far as there is room."""
        while lease.wanted and lease.wanted[0] <= end:
            position = min(lease.wanted.pop(0), end - 1)  # the state at the end goes to the sequence's own pages
            if position > start and position not in lease.snapshots and self.state_pages + spare <= self.available:
                lease.snapshots[position] = self._take_state()

    def guess(self, lease: Lease, start: int, count: int) -> int:
        """Finds pages for the state ahead of each drafted token, so that it can be undone. Says for how many."""
        count = min(count, self.available // self.state_pages)
        lease.guesses = {position: self._take_state() for position in range(start, start + count)}
        return count

    def settle(self, lease: Lease, position: int) -> None:
        """Ends a draft that was right up to `position`."""
        if position in lease.guesses:
            lease.state, lease.guesses[position] = lease.guesses[position], lease.state
        self._discard(lease.guesses)

    def publish(self, lease: Lease, tokens: list[int]) -> None:
        """Offers the lease's snapshots to other sequences. The full pages before them must already be kept."""
        for position, pages in lease.snapshots.items():
            depth, rest = divmod(position, self.page_tokens)
            chain, key = [lease.nodes[depth - 1] if depth else self._root], (~rest, *tokens[position - rest : position])
            for page in pages:
                chain.append(self._adopt(chain[-1], LINK if chain[1:] else key, page))
            for node in reversed(chain[1:]):
                self._let_go(node)
        lease.snapshots.clear()

    def retire(self, lease: Lease, tokens: list[int], position: int) -> None:
        """Keeps the state of a sequence that stops at `position`, where its next turn will resume."""
        self.settle(lease, position)
        self.keep(lease, tokens, position)
        lease.snapshots[position], lease.state = lease.state, []
        self.publish(lease, tokens)

    def _discard(self, states: dict[int, list[int]]) -> None:
        while states:
            for page in states.popitem()[1]:
                self._give_back(page)

    def release(self, lease: Lease) -> None:
        for states in (lease.snapshots, lease.guesses, {0: lease.state}):
            self._discard(states)
        lease.state = []
        super().release(lease)
