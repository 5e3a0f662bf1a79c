"""Running a function in a policy's region: its inputs are widened, and its outputs cast."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import jmp
import numpy as np
from jax.typing import DTypeLike

from mpjax import _frameworks, _objects
from mpjax._boundary import widening
from mpjax._boundary.arguments import Arguments, data_in
from mpjax._compat import jax_internals
from mpjax._dtypes import PyTree, is_array, is_float
from mpjax._engine.jaxprs import regions
from mpjax._engine.jaxprs.regions import Origin
from mpjax._trees import Args, Function, Kwargs, map_leaves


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
        return is_held(value) or _frameworks.is_lent(value)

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

    def outputs_in(value: object) -> _objects.Contents:
        return {} if id(value) in kept or is_whole(value) else data_in(value)

    result = map_leaves(of_leaf, result, is_whole)
    if _objects.Search(objects, is_output, outputs_in).targets:
        kept.update(id(value) for value, _ in _objects.reachable(inputs))
        search = _objects.Search(objects, is_output, outputs_in)
        search.replace({key: regions.stored(x, dtype) for key, x in search.targets.items()})
    return result


def require_available(policy: jmp.Policy) -> None:
    dtypes = policy.param_dtype, policy.compute_dtype, policy.output_dtype
    if any(dtype is jnp.float64 for dtype in dtypes) and not jax.config.jax_enable_x64:
        raise ValueError(
            f"The policy '{policy}' uses float64, which JAX has turned off. Call "
            "jax.config.update('jax_enable_x64', True), or use float32."
        )
