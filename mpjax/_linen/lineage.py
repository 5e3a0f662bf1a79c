"""The chain of modules above a running one.

Lifted transforms hide it: the module that runs inside `nn.scan` or `nn.jit` is a parentless copy,
and `nn.jit` shares one trace among modules of any name. Scope flags do cross those transforms and
are in `nn.jit`'s cache key, so where paths matter each scope gets its lineage as a flag.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import flax.linen as nn
from flax.core import Scope, freeze

from mpjax._compat import flax_internals
from mpjax._dtypes import PyTree
from mpjax._linen.shadowing import shadowing
from mpjax._rules import Path

_FLAG = "mpjax_lineage"


class Step(NamedTuple):
    path: Path
    cls: type


class _Flag:
    def __init__(self, steps: list[Step]) -> None:
        self.steps = steps

    def __hash__(self) -> int:
        return hash(self.steps[-1].path)


def ancestors(module: nn.Module) -> list[nn.Module]:
    """Outermost first, ending with the module itself."""
    chain = [module]
    while isinstance(chain[0].parent, nn.Module):
        chain.insert(0, chain[0].parent)
    return chain


def steps_to(module: nn.Module) -> list[Step]:
    chain = ancestors(module)
    steps = [Step(each.path, type(each)) for each in chain]
    flag = flax_internals.scope_of(chain[0]).flags.get(_FLAG)
    if flag is not None and flag.steps[-1].path == steps[0].path:
        return flag.steps + steps[1:]
    return steps


@contextlib.contextmanager
def flagging_children(module: nn.Module, note: Callable[[Step, nn.Module], None]) -> Iterator[None]:
    """Flags the scopes of the submodules that exist, and of those made meanwhile."""
    scope, steps = flax_internals.scope_of(module), steps_to(module)

    def flag(child_scope: Scope, child: nn.Module, above: list[Step]) -> None:
        own = [*above, Step(child_scope.path, type(child))]
        note(own[-1], child)
        child_scope.flags = freeze({**child_scope.flags, _FLAG: _Flag(own)})
        for grandchild in flax_internals.bound_children(child):
            flag(flax_internals.scope_of(grandchild), grandchild, own)

    def push(name: str | None = None, *args: PyTree, **kwargs: PyTree) -> Scope:
        pushed = type(scope).push(scope, name, *args, **kwargs)
        if name and (child := flax_internals.child_named(module, name)) is not None:
            flag(pushed, child, steps)
        return pushed

    for child in flax_internals.bound_children(module):
        flag(flax_internals.scope_of(child), child, steps)
    with shadowing(scope, push=push):
        yield
