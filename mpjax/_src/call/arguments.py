"""Runs a function in a policy's region: its inputs are upcast, and its outputs cast.

Upcasting an array inside a list or dict means copying that container. A function may write to its
arguments, so `Arguments` applies what it wrote in the copies to the caller's originals.

An array that the call computes and writes over a half array is stored in half, except under
`params=keep`. An array that only moves keeps its dtype. A mapping keeps its type and the order of
its keys.
"""

import collections
from collections.abc import Callable

import jax
import jax.numpy as jnp
import jmp
import numpy as np
from jax.typing import DTypeLike

from mpjax._src.call import upcasting
from mpjax._src.compat import jax_internals
from mpjax._src.frameworks.interface import is_bound, is_framework_object, is_stateful
from mpjax._src.ir import regions
from mpjax._src.util import objects
from mpjax._src.util.context import TraceContext
from mpjax._src.util.dtypes import PyTree, is_array, is_float, is_half
from mpjax._src.util.objects import Contents, Search, contents, reachable
from mpjax._src.util.trees import Args, Function, Kwargs, Pairs, is_tree_node, map_leaves

# Called with each policy as it begins.
on_policy = TraceContext[Callable[[jmp.Policy], None]](lambda _: None)


def call_in_region(
    fn: Function,
    args: Args,
    kwargs: Kwargs,
    policy: jmp.Policy,
    origin: regions.Origin,
    output_dtype: DTypeLike | None = None,
    is_held: Callable[[object], bool] = lambda _: False,
) -> object:
    """Calls `fn` with its equations marked for the policy.

    `is_held` selects pytrees of parameters or state, which are not cast as inputs or outputs.
    """
    require_available(policy)
    on_policy.value(policy)
    read_input = upcasting.input_reader(policy, origin)

    def is_leaf(value: object) -> bool:
        return is_held(value) or is_stateful(value)

    def admit(leaf: object) -> object:
        if not is_array(leaf):
            return leaf
        if isinstance(leaf, np.ndarray) and is_float(leaf):
            leaf = jnp.asarray(leaf)  # otherwise NumPy would compute with it, outside the trace
        return read_input(leaf)

    with regions.mark_policy(policy, origin), upcasting.under(policy):
        arguments = Arguments(admit, (args, kwargs), callee=fn, is_leaf=is_leaf)
        result = fn(*arguments.copied[0], **arguments.copied[1])
        arguments.write_back()
        arguments.recall_copies()
        if output_dtype is None:
            return result
        return _outputs_in(output_dtype, result, (fn, args, kwargs), is_leaf)


def _outputs_in(
    dtype: DTypeLike, result: PyTree, inputs: object, is_leaf: Callable[[object], bool]
) -> object:
    """Casts the arrays in a result to `dtype`.

    Arrays inside objects that are not pytrees are cast too, unless the inputs also hold the object.
    """
    trace, others, kept = jax_internals.current_trace(), [], set[int]()

    def cast_leaf(leaf: object) -> object:
        others.extend([] if is_array(leaf) else [leaf])
        return regions.stored(leaf, dtype)

    def is_output(value: PyTree) -> bool:
        return jax_internals.belongs_to(value, trace) and is_float(value) and value.dtype != dtype

    def outputs_in(value: object) -> Contents:
        return {} if id(value) in kept or is_leaf(value) else data_in(value)

    result = map_leaves(cast_leaf, result, is_leaf)
    if Search(others, is_output, outputs_in).targets:
        kept.update(id(value) for value, _ in reachable(inputs))
        search = Search(others, is_output, outputs_in)
        search.replace({key: regions.stored(x, dtype) for key, x in search.targets.items()})
    return result


def require_available(policy: jmp.Policy) -> None:
    """Raises if a policy asks for float64 and JAX would silently give float32."""
    dtypes = policy.param_dtype, policy.compute_dtype, policy.output_dtype
    if any(dtype is jnp.float64 for dtype in dtypes) and not jax.config.jax_enable_x64:
        raise ValueError(
            f"The policy '{policy}' uses float64, which JAX has turned off. Call "
            "jax.config.update('jax_enable_x64', True), or use float32."
        )


class Arguments:
    """Maps `fn` over a tree of arguments, and later writes a call's changes back to the tree.

    The mapped tree is `copied`. Containers in which no leaf changes are not copied.
    """

    def __init__(
        self,
        fn: Callable[[PyTree], object],
        tree: PyTree,
        pairs: Pairs | None = None,
        callee: object = None,
        is_leaf: Callable[[object], bool] = is_stateful,
    ) -> None:
        """`fn` may record in `pairs` the containers that it copies itself."""
        self._pairs: Pairs = {} if pairs is None else pairs
        self.copied = map_leaves(fn, tree, is_leaf, changed=self._pairs)
        self._originals = {id(copy): original for original, copy in self._pairs.values()}
        self._copies = [copy for _, copy in self._pairs.values() if _is_container(copy)]
        self.containers = {id(copy): self._originals[id(copy)] for copy in self._copies}
        self._snapshot = objects.Snapshot(self._copies, self._data_in)
        self._holders = [tree, callee]
        has_halves = any(is_half(original) for original, _ in self._pairs.values())
        found = reachable(self._holders, _outside_running_models) if has_halves else ()
        self._existing = {id(value): value for value, _ in found}

    def write_back(self) -> None:
        """Applies the call's writes to the originals, rounding values that replace half arrays."""
        changed = set(map(id, self._snapshot.changed()))
        for copy in self._copies if changed else ():
            original = self._originals[id(copy)]
            is_plain = type(copy) in (dict, list)
            if id(copy) in changed or not (is_plain or isinstance(original, tuple)):
                objects.update(original, self._written(copy, original, changed))

    def recall_copies(self) -> None:
        """Replaces each copy that the call stored in an uncopied object with its original."""
        if self._originals:
            search = Search(
                self._holders, lambda x: id(x) in self._originals, _outside_running_models
            )
            search.replace(self._originals)

    def _data_in(self, value: object) -> Contents:
        return contents(value) if id(value) in self.containers else data_in(value)

    def _written(self, copy: object, original: object, changed: set[int]) -> Contents:
        """The contents that an original is to have, given what the call did to its copy."""
        old, given, now = contents(original), self._snapshot.before(copy), contents(copy)

        def is_written(key: objects.Key, value: object) -> bool:
            if key not in given or given[key] is not value:
                return True
            # A pytree of the user's may have put its leaves into new containers of its own.
            is_own = id(value) not in self._originals and value is not old.get(key)
            return is_own and any(id(x) in changed for x, _ in reachable(value, data_in))

        under = self._overwritten(copy, old, now)
        return {key: value for key, value in old.items() if key not in given} | {
            key: self.returned(value, under.get(key)) if is_written(key, value) else old[key]
            for key, value in now.items()
            if key in old or is_written(key, value)
        }

    def _overwritten(self, holder: object, old: Contents, now: Contents) -> Contents:
        """As `overwritten`, with each copy in `now` counted as its original."""
        return overwritten(holder, old, {k: self._originals.get(id(x), x) for k, x in now.items()})

    def returned(self, new: PyTree, old: PyTree) -> object:
        """Returns the value that the caller sees when the call has written `new` over `old`."""
        if id(new) in self._originals:
            return self._originals[id(new)]
        if id(new) in self._existing:
            return new
        if _is_container(new):
            under = self._overwritten(new, contents(old), contents(new))
            return objects.mapped(lambda key, item: self.returned(item, under.get(key)), new)
        is_over_half = is_half(old) and id(old) in self._pairs and _may_be_computed(new)
        return regions.stored(new, old.dtype) if is_over_half else new


def _may_be_computed(value: object) -> bool:
    """Whether the call may have computed a value.

    A concrete array inside a trace can only have been moved there, say from a global.
    """
    is_traced = regions.mode().deferred and not jax_internals.is_eager()
    return not is_traced or isinstance(value, jax.core.Tracer)


def overwritten(holder: object, old: Contents, now: Contents) -> Contents:
    """Returns the old value at each key, or `{}` if a sequence's items have shifted.

    After a shift among items of different dtypes, an index does not tell which dtype belongs there.
    """
    if not isinstance(holder, list | tuple | collections.deque):
        return old
    ids = set(map(id, old.values()))
    moved = [(x, old.get(key)) for key, x in now.items() if id(x) in ids and x is not old.get(key)]
    return old if all(_dtypes_in(x) == _dtypes_in(before) for x, before in moved) else {}


def _dtypes_in(value: object) -> list[object]:
    return [x.dtype for x, _ in reachable(value, data_in) if is_array(x)]


def _is_container(value: object) -> bool:
    return not is_stateful(value) and is_tree_node(value)


def _outside_running_models(value: object) -> Contents:
    return {} if is_bound(value) else contents(value)


def data_in(value: object) -> Contents:
    """As `contents`, but it does not enter functions, iterators or a framework's objects."""
    is_closed = is_framework_object(value) or not objects.is_data(value)
    return {} if is_closed else contents(value)
