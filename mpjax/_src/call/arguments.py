"""Passing a call copies of its arguments, and carrying its writes back to the originals.

Running a function in a policy's region: its inputs are widened, and its outputs cast.
"""

import collections
from collections.abc import Callable

import jax
import jax.numpy as jnp
import jmp
import numpy as np
from jax.typing import DTypeLike

from mpjax._src.call import widening
from mpjax._src.compat import jax_internals
from mpjax._src.frameworks import interface
from mpjax._src.frameworks.interface import is_bound, is_lent
from mpjax._src.ir import regions
from mpjax._src.ir.regions import Origin
from mpjax._src.util.dtypes import PyTree, is_array, is_float, is_half
from mpjax._src.util.objects import (
    Contents,
    Key,
    Search,
    Snapshot,
    contents,
    is_data,
    mapped,
    reachable,
    update,
)
from mpjax._src.util.trees import Args, Function, Kwargs, Pairs, is_tree_node, map_leaves


class Arguments:
    """`lent` is `tree` with `fn` applied to its leaves. Containers that this changes are copies."""

    def __init__(
        self,
        fn: Callable[[PyTree], object],
        tree: PyTree,
        pairs: Pairs | None = None,
        callee: object = None,
        is_leaf: Callable[[object], bool] = is_lent,
    ) -> None:
        """`fn` may record in `pairs` the containers that it copies itself."""
        self._pairs: Pairs = {} if pairs is None else pairs
        self.lent = map_leaves(fn, tree, is_leaf, changed=self._pairs)
        self._originals = {id(copy): original for original, copy in self._pairs.values()}
        self._copies = [copy for _, copy in self._pairs.values() if _is_container(copy)]
        self.containers = {id(copy): self._originals[id(copy)] for copy in self._copies}
        self._before = Snapshot(self._copies, self._data_in)
        self._given = [tree, callee]
        has_halves = any(is_half(original) for original, _ in self._pairs.values())
        found = reachable(self._given, _outside_running_models) if has_halves else ()
        self._existing = {id(value): value for value, _ in found}

    def write_back(self) -> None:
        """What the call computed and wrote over a half array is stored in half."""
        changed = set(map(id, self._before.changed()))
        for copy in self._copies if changed else ():
            original = self._originals[id(copy)]
            is_plain = type(copy) in (dict, list)
            if id(copy) in changed or not (is_plain or isinstance(original, tuple)):
                update(original, self._written(copy, original, changed))

    def recall_copies(self) -> None:
        """Puts the originals where the call left copies, in the holders that were not copied."""
        if self._originals:
            search = Search(
                self._given, lambda x: id(x) in self._originals, _outside_running_models
            )
            search.replace(self._originals)

    def _data_in(self, value: object) -> Contents:
        return contents(value) if id(value) in self.containers else data_in(value)

    def _written(self, copy: object, original: object, changed: set[int]) -> Contents:
        old, lent, now = contents(original), self._before.of(copy), contents(copy)

        def is_written(key: Key, value: object) -> bool:
            if key not in lent or lent[key] is not value:
                return True
            # A pytree of the user's may have put its leaves into new containers of its own.
            is_own = id(value) not in self._originals and value is not old.get(key)
            return is_own and any(id(x) in changed for x, _ in reachable(value, data_in))

        under = self._overwritten(copy, old, now)
        return {key: value for key, value in old.items() if key not in lent} | {
            key: self.returned(value, under.get(key)) if is_written(key, value) else old[key]
            for key, value in now.items()
            if key in old or is_written(key, value)
        }

    def _overwritten(self, holder: object, old: Contents, now: Contents) -> Contents:
        return overwritten(holder, old, {k: self._originals.get(id(x), x) for k, x in now.items()})

    def returned(self, new: PyTree, old: PyTree) -> object:
        """What the caller gets for a value that the call has put in the place of `old`."""
        if id(new) in self._originals:
            return self._originals[id(new)]
        if id(new) in self._existing:
            return new
        if _is_container(new):
            under = self._overwritten(new, contents(old), contents(new))
            return mapped(lambda key, item: self.returned(item, under.get(key)), new)
        is_over_half = is_half(old) and id(old) in self._pairs and _may_be_computed(new)
        return regions.stored(new, old.dtype) if is_over_half else new


def _may_be_computed(value: object) -> bool:
    """In a trace, a concrete array can only have been moved, perhaps from a global."""
    is_traced = regions.mode().deferred and not jax_internals.is_eager()
    return not is_traced or isinstance(value, jax.core.Tracer)


def overwritten(holder: object, old: Contents, now: Contents) -> Contents:
    """`old`, or nothing if a sequence has shifted so that its indices say nothing of dtypes."""
    if not isinstance(holder, list | tuple | collections.deque):
        return old
    ids = set(map(id, old.values()))
    moved = [(x, old.get(key)) for key, x in now.items() if id(x) in ids and x is not old.get(key)]
    return old if all(_dtypes_in(x) == _dtypes_in(before) for x, before in moved) else {}


def _dtypes_in(value: object) -> list[object]:
    return [x.dtype for x, _ in reachable(value, data_in) if is_array(x)]


def _is_container(value: object) -> bool:
    return not is_lent(value) and is_tree_node(value)


def _outside_running_models(value: object) -> Contents:
    return {} if is_bound(value) else contents(value)


def data_in(value: object) -> Contents:
    is_closed = is_lent(value) or is_bound(value) or not is_data(value)
    return {} if is_closed else contents(value)


def call_in_region(
    fn: Function,
    args: Args,
    kwargs: Kwargs,
    policy: jmp.Policy,
    origin: Origin,
    output_dtype: DTypeLike | None = None,
    is_held: Callable[[object], bool] = lambda _: False,
) -> object:
    """Calls `fn` with its equations marked for the policy.

    `is_held` picks pytrees of parameters or state, which are neither inputs nor outputs.
    """
    require_available(policy)
    of_input = widening.of_inputs(policy, origin)

    def is_whole(value: object) -> bool:
        return is_held(value) or interface.is_lent(value)

    def admit(leaf: object) -> object:
        if not is_array(leaf):
            return leaf
        if isinstance(leaf, np.ndarray) and is_float(leaf):
            leaf = jnp.asarray(leaf)  # or NumPy would compute with it, unseen
        return of_input(leaf)

    with regions.mark_policy(policy, origin), widening.under(policy):
        arguments = Arguments(admit, (args, kwargs), callee=fn, is_leaf=is_whole)
        result = fn(*arguments.lent[0], **arguments.lent[1])
        arguments.write_back()
        arguments.recall_copies()
        if output_dtype is None:
            return result
        return _outputs_in(output_dtype, result, (fn, args, kwargs), is_whole)


def _outputs_in(
    dtype: DTypeLike, result: PyTree, inputs: object, is_whole: Callable[[object], bool]
) -> object:
    """Also the arrays in plain objects, unless the module or the arguments hold those too."""
    trace, objects, kept = jax_internals.current_trace(), [], set[int]()

    def of_leaf(leaf: object) -> object:
        objects.extend([] if is_array(leaf) else [leaf])
        return regions.stored(leaf, dtype)

    def is_output(value: PyTree) -> bool:
        return jax_internals.belongs_to(value, trace) and is_float(value) and value.dtype != dtype

    def outputs_in(value: object) -> Contents:
        return {} if id(value) in kept or is_whole(value) else data_in(value)

    result = map_leaves(of_leaf, result, is_whole)
    if Search(objects, is_output, outputs_in).targets:
        kept.update(id(value) for value, _ in reachable(inputs))
        search = Search(objects, is_output, outputs_in)
        search.replace({key: regions.stored(x, dtype) for key, x in search.targets.items()})
    return result


def require_available(policy: jmp.Policy) -> None:
    dtypes = policy.param_dtype, policy.compute_dtype, policy.output_dtype
    if any(dtype is jnp.float64 for dtype in dtypes) and not jax.config.jax_enable_x64:
        raise ValueError(
            f"The policy '{policy}' uses float64, which JAX has turned off. Call "
            "jax.config.update('jax_enable_x64', True), or use float32."
        )
