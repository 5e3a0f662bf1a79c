"""Spreading facts over a jaxpr and all that is nested in it, in time linear in their size.

Facts only grow, and a step runs again only when a fact that it reads has grown. So it runs a
bounded number of times, however the loops around it nest or shift their carries.
"""

from __future__ import annotations

import collections
import heapq
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Generic, TypeAlias

from jax.extend.core import Literal

from mpjax._engine.jaxprs.equations import Atom
from mpjax._engine.jaxprs.flags import Flags

if TYPE_CHECKING:
    from mpjax._engine.jaxprs.graph import Graph

# A jaxpr that is called twice has the same variables in two graphs.
Node: TypeAlias = "tuple[Graph, Atom]"


class Flow(Generic[Flags]):
    """Add steps in the order in which facts spread, and then call `solve`.

    Args:
      table: where a graph keeps its facts.
      read: the fact of a value so far.
      settled: a graph whose facts are only read.
    """

    def __init__(
        self,
        table: Callable[[Graph], dict[Atom, Flags]],
        read: Callable[[Graph, Atom], Flags],
        settled: Graph | None = None,
    ) -> None:
        self._table: Callable[[Graph], dict[Atom, Flags]] = table
        self._read: Callable[[Graph, Atom], Flags] = read
        self._settled = settled
        self._steps: list[Callable[[], Iterable[tuple[Node, Flags]]]] = []
        self._watchers: dict[Node, list[int]] = collections.defaultdict(list)

    def step(self, reads: Iterable[Node], run: Callable[[], Iterable[tuple[Node, Flags]]]) -> None:
        for node in reads:
            if not isinstance(node[1], Literal):
                self._watchers[node].append(len(self._steps))
        self._steps.append(run)

    def link(self, source: Node, target: Node) -> None:
        self.step([source], lambda: [(target, self._read(*source))])

    def seed(self, target: Node, fact: Flags) -> None:
        self.step([], lambda: [(target, fact)])

    def solve(self) -> None:
        # The earliest step goes first, so a loop settles before anything after it runs.
        todo = list(range(len(self._steps)))
        waiting = set(todo)
        while todo:
            waiting.remove(index := heapq.heappop(todo))
            for node, fact in self._steps[index]():
                for watcher in self._watchers.get(node, ()) if self._grow(*node, fact) else ():
                    if watcher not in waiting:
                        waiting.add(watcher)
                        heapq.heappush(todo, watcher)

    def _grow(self, graph: Graph, atom: Atom, fact: Flags) -> bool:
        if graph is self._settled or isinstance(atom, Literal):
            return False
        table = self._table(graph)
        old = table.get(atom)
        table[atom] = new = fact if old is None else old | fact
        return new is not old
