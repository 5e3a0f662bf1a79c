"""Running a function in a policy's region: its inputs are widened, and its outputs cast."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import jmp
import numpy as np

from mpjax import _objects
from mpjax._boundary import widening
from mpjax._boundary.arguments import Arguments, data_in
from mpjax._compat import flax_internals, jax_internals
from mpjax._dtypes import is_array, is_float, map_leaves
from mpjax._engine.jaxprs import regions
from mpjax._engine.jaxprs.regions import Origin


def call_in_region(
    fn: Callable[..., Any],
    args: Any,
    kwargs: Any,
    policy: jmp.Policy,
    origin: Origin,
    output_dtype: Any = None,
) -> Any:
    """Calls `fn` with its equations marked for the policy."""
    require_available(policy)
    of_input = widening.of_inputs(policy, origin)

    def admit(leaf: Any) -> Any:
        if not is_array(leaf):
            return leaf
        if isinstance(leaf, np.ndarray) and is_float(leaf):
            leaf = jnp.asarray(leaf)  # or NumPy would compute with it, unseen
        return of_input(leaf)

    with regions.mark_policy(policy, origin), widening.under(policy):
        arguments = Arguments(admit, (args, kwargs), callee=fn)
        result = fn(*arguments.lent[0], **arguments.lent[1])
        arguments.write_back()
        arguments.recall_copies()
        return (
            result
            if output_dtype is None
            else _outputs_in(output_dtype, result, (fn, args, kwargs))
        )


def map_arrays(fn: Callable[[Any], Any], tree: Any) -> Any:
    """Maps over a tree without entering NNX objects: what they hold is state."""
    return map_leaves(fn, tree, flax_internals.is_nnx_object)


def _outputs_in(dtype: Any, result: Any, inputs: Any) -> Any:
    """Also the arrays in plain objects, unless the module or the arguments hold those too."""
    trace, objects, kept = jax_internals.current_trace(), [], set[int]()

    def of_leaf(leaf: Any) -> Any:
        objects.extend([] if is_array(leaf) else [leaf])
        return regions.stored(leaf, dtype)

    def is_output(value: Any) -> bool:
        return jax_internals.belongs_to(value, trace) and is_float(value) and value.dtype != dtype

    def outputs_in(value: Any) -> _objects.Contents:
        return {} if id(value) in kept else data_in(value)

    result = map_arrays(of_leaf, result)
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
