"""Running a call with its matmuls in half precision."""

import contextlib
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from jax.extend.core import Jaxpr, Var

from mpjax._compat import jax_internals
from mpjax._engine import eager, matmuls, recompute, regions, rounding, tracing, walk

_cache: walk.Cache = weakref.WeakKeyDictionary()


def run(
    call: Callable[[], Any],
    *,
    context: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
    is_leaf: Callable[[Any], bool] | None = None,
) -> Any:
    """Returns `call()`, with every region that it marks converted.

    Args:
      call: runs the model. Any array it makes and does not return is lost.
      context: entered around `call`, and again around derivative rules that JAX traces later.
      is_leaf: picks out pytree nodes of the result that hold no new arrays.
    """

    @contextlib.contextmanager
    def resume() -> Iterator[None]:
        with regions.deferring(), context():
            yield

    with resume():
        traced = tracing.trace(call, is_leaf)
    converted = walk.Walk(_rewrite, resume, _cache)(traced.jaxpr, walk.Place())
    outcomes = converted.outcomes
    if outcomes and not (outcomes[None] or outcomes[matmuls.ALREADY_HALF]):
        warnings.warn(
            f"mpjax found {outcomes.total()} matmul(s) under a half policy and could convert "
            f"none, because {' or '.join(map(str, outcomes))}. Remove `precision=` from the "
            "model and unset jax_default_matmul_precision, or use the policy 'float32'.",
            stacklevel=jax_internals.user_stacklevel(),
        )
    jaxpr = (
        eager.reuse_control_flow(converted.jaxpr) if jax_internals.is_eager() else converted.jaxpr
    )
    return traced.result(jax_internals.evaluate(jaxpr))


def _rewrite(jaxpr: Jaxpr, place: walk.Place, activations: set[Var]) -> Jaxpr:
    rounded = rounding.round_at_matmuls(jaxpr, place, activations)
    return jaxpr if rounded is jaxpr else recompute.recompute_between_matmuls(rounded, place)
