"""The books of KV pages: which are free, which sequences hold, and which are kept for prompts that begin alike.

Kept pages form a tree, in which a path from the root spells the tokens whose keys and values its pages hold.
A page number `~n` is slot n of host memory.
"""

import heapq
from bisect import bisect_left, insort
from collections import OrderedDict
from dataclasses import dataclass, field

from tsrun.step import Stop

Key = tuple[int, ...]


@dataclass(eq=False, slots=True)
class Node:
    """A kept page, which no step writes again. Only a leaf may be part full."""

    parent: "Node | None"
    key: Key
    page: int
    holders: int = 0
    drafted: bool = False  # whether a draft model has filled its part of the page
    children: dict[Key, "Node"] = field(default_factory=dict)
    keys: list[Key] = field(default_factory=list)  # of the children, sorted

    def nearest(self, key: Key) -> tuple[int, "Node"]:
        """The child that shares the most leading tokens with `key`, and how many. It is a neighbour in the order."""
        place, best = bisect_left(self.keys, key), (0, self)
        for other in self.keys[max(place - 1, 0) : place + 1]:
            differences = (index for index, (a, b) in enumerate(zip(key, other, strict=False)) if a != b)
            if (shared := next(differences, min(len(key), len(other)))) > best[0]:
                best = shared, self.children[other]
        return best


@dataclass
class Lease:
    """A sequence's pages. The first of them belong to `nodes`, and the rest to it alone."""

    pages: list[int] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    # For a recurrent model: the pages of its state, and by position those of earlier states that steps also write.
    state: list[int] = field(default_factory=list)
    snapshots: dict[int, list[int]] = field(default_factory=dict)
    guesses: dict[int, list[int]] = field(default_factory=dict)
    wanted: list[int] = field(default_factory=list)  # positions of snapshots to come

    @property
    def private(self) -> list[int]:
        return self.pages[len(self.nodes) :]

    def stops(self, start: int, end: int) -> list[Stop]:
        """The states of a step from `start` to `end`."""
        if not self.state:
            return []
        between = (stop for stop in (self.snapshots | self.guesses).items() if start < stop[0] < end)
        return [(start, self.state), *between, (end, self.state)]


class PagePool:
    def __init__(self, page_tokens: int, capacity: int, most_idle: int, host_slots: int) -> None:
        """Once `most_idle` kept pages have no holder, the oldest is reused before any new memory is touched."""
        self.page_tokens, self.capacity, self.most_idle, self.host_slots = page_tokens, capacity, most_idle, host_slots
        self.reset()

    def reset(self) -> None:
        self.touched = 0
        # (from, to), for the device to make in order before the next step. A copy from None writes zeros.
        self.copies: list[tuple[int | None, int]] = []
        self._root = Node(None, (), 0)
        self._free: list[int] = []
        self._free_slots = [~slot for slot in reversed(range(self.host_slots))]
        # Oldest first. Whoever holds a node holds its parent, and lets go of that later, so leaves come first.
        self.idle: OrderedDict[Node, None] = OrderedDict()
        self.on_host: OrderedDict[Node, None] = OrderedDict()

    @property
    def held(self) -> int:
        return self.touched - len(self._free) - len(self.idle)

    @property
    def available(self) -> int:
        return self.capacity - self.held

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)

    def lease(self, tokens: list[int], spare: int, reuse: bool) -> tuple[Lease, int] | None:
        """Pages for `tokens`, and how many of those are cached; or None if that would not leave `spare` pages.

        The last token is never cached, as its logits are wanted.
        """
        nodes, shared, source = self._match(tokens[:-1] if reuse else [])
        needed = self._needed(nodes, tokens)
        if needed + spare > self.available:
            return None
        shared *= needed < self.available  # the source of a copy takes a page too
        return self._grant(tokens, nodes, shared, source), len(nodes) * self.page_tokens + shared

    def _match(self, tokens: list[int]) -> tuple[list[Node], int, Node]:
        """The full pages that begin `tokens`, then how many more tokens another page has, and that page."""
        size, node = self.page_tokens, self._root
        nodes: list[Node] = []
        for key in zip(*[iter(tokens)] * size, strict=False):
            if not (child := node.children.get(key)):
                break
            nodes.append(node := child)
        return nodes, *node.nearest(tuple(tokens[len(nodes) * size : (len(nodes) + 1) * size]))

    def _needed(self, nodes: list[Node], tokens: list[int]) -> int:
        return self.pages_for(len(tokens)) - sum(node.holders > 0 for node in nodes)

    def _grant(self, tokens: list[int], nodes: list[Node], shared: int, source: Node) -> Lease:
        for node in [*nodes, source] if shared else nodes:
            self._hold(node)
        for node in nodes:
            if node.page < 0:
                self.copies.append((node.page, page := self._take()))
                self._move(node, page)
        lease = Lease([node.page for node in nodes], nodes)
        self.grow(lease, len(tokens))
        if shared:
            self.copies.append((source.page, lease.private[0]))
            self._let_go(source)
        return lease

    def grow(self, lease: Lease, tokens: int) -> bool:
        """Extends a lease to hold `tokens`, if there are pages enough."""
        missing = self.pages_for(tokens) - len(lease.pages)
        if missing > self.available:
            return False
        lease.pages += (self._take() for _ in range(missing))
        return True

    def keep(self, lease: Lease, tokens: list[int], count: int) -> None:
        """Offers the pages of the first `count` tokens to other sequences. The lease must not write them again."""
        size = self.page_tokens
        for index in range(len(lease.nodes), self.pages_for(count)):
            parent = lease.nodes[-1] if lease.nodes else self._root
            key = tuple(tokens[index * size : min(count, (index + 1) * size)])
            lease.nodes.append(node := self._adopt(parent, key, lease.pages[index]))
            lease.pages[index] = node.page

    def _adopt(self, parent: Node, key: Key, page: int) -> Node:
        """Holds the child that covers `key`. It gets `page`, unless it has one that serves."""
        shared, node = parent.nearest(key)
        if shared < len(key):
            node = parent.children[key] = Node(parent, key, page, holders=1)
            insort(parent.keys, key)
            return node
        self._hold(node)
        if node.page < 0 and node.key == key:
            self._move(node, page)
        else:
            self._give_back(page)
        return node

    def release(self, lease: Lease) -> None:
        for page in lease.private:
            self._give_back(page)
        for node in reversed(lease.nodes):
            self._let_go(node)
        lease.pages, lease.nodes = [], []

    def _queue(self, node: Node) -> OrderedDict[Node, None]:
        return self.on_host if node.page < 0 else self.idle

    def _hold(self, node: Node) -> None:
        self._queue(node).pop(node, None)
        node.holders += 1

    def _let_go(self, node: Node) -> None:
        node.holders -= 1
        if not node.holders:
            self._queue(node)[node] = None

    def _give_back(self, page: int) -> None:
        if page < 0:
            self._free_slots.append(page)
        else:
            heapq.heappush(self._free, page)

    def _move(self, node: Node, page: int) -> None:
        self._give_back(node.page)
        node.page = page

    def _take(self) -> int:
        """The lowest free page, so that little memory is committed."""
        if not self._free:
            if self.touched < self.capacity and len(self.idle) <= self.most_idle:
                self.touched += 1
                return self.touched - 1
            self._evict(next(iter(self.idle)))
        return heapq.heappop(self._free)

    def _evict(self, node: Node) -> None:
        if self.on_host and not self._free_slots:
            self._forget(next(iter(self.on_host)))
        if not self._free_slots:
            self._forget(node)
            return
        del self.idle[node]
        self.copies.append((node.page, slot := self._free_slots.pop()))
        self._move(node, slot)
        self.on_host[node] = None

    def _forget(self, node: Node) -> None:
        assert node.parent is not None
        del node.parent.children[node.key], node.parent.keys[bisect_left(node.parent.keys, node.key)]
        doomed = [node]
        for node in doomed:
            doomed += node.children.values()
            del self._queue(node)[node]
            self._give_back(node.page)
