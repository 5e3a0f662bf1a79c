"""What a Linen module reads and stores through `param` and `variable`."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
from flax.core.scope import Variable

from mpjax._boundary import widening
from mpjax._compat import flax_internals
from mpjax._dtypes import cast, is_half, map_leaves
from mpjax._engine.jaxprs import regions
from mpjax._engine.jaxprs.regions import Origin
from mpjax._linen.lineage import is_within
from mpjax._linen.shadowing import shadowing
from mpjax._policy import FLOAT32_POLICY
from mpjax._rules import Path

# The paths of new parameters that are yet to be rounded, and the dtype for each.
_unrounded = contextvars.ContextVar[dict[Path, Any]]("unrounded")


def governing(module: nn.Module, param_dtype: Any) -> contextlib.AbstractContextManager[None]:
    """New parameters are stored in `param_dtype`. Half parameters and state may be read as fp32."""
    cls = type(module)

    def param(name: str, init_fn: Any, *args: Any, **kwargs: Any) -> Any:
        draw = _drawing(module, name, init_fn, param_dtype)
        return as_parameters(cls.param(module, name, draw, *args, **kwargs))

    def variable(col: str, name: str, init_fn: Any = None, *args: Any, **kwargs: Any) -> Any:
        if col == "params" and init_fn is not None:
            init_fn = _drawing(module, name, init_fn, param_dtype)
        found = cls.variable(module, col, name, init_fn, *args, **kwargs)
        if type(found) is Variable and _is_state(module, col):
            found.__class__, vars(found)["owner"] = _State, module
        return found

    def get_variable(col: str, *args: Any, **kwargs: Any) -> Any:
        value = cls.get_variable(module, col, *args, **kwargs)
        return _read(value, module) if _is_state(module, col) else value

    def put_variable(col: str, name: str, value: Any) -> None:
        if _is_state(module, col):
            value = _written(cls.get_variable(module, col, name), value, module)
        cls.put_variable(module, col, name, value)

    return shadowing(
        module,
        param=param,
        variable=variable,
        get_variable=get_variable,
        put_variable=put_variable,
    )


def as_parameters(tree: Any) -> Any:
    widens = widening.is_on() is not False
    return map_leaves(lambda x: regions.as_parameters(widening.of_parameter(x, widens)), tree)


@contextlib.contextmanager
def rounding_afterwards(module: nn.Module) -> Iterator[None]:
    """For a module that transforms the new parameters of its layers before they are stored."""
    token = _unrounded.set(dtypes := dict[Path, Any]())
    try:
        yield
    finally:
        _unrounded.reset(token)
    layers = flax_internals.with_field_modules(module)
    for (*path, name), dtype in dtypes.items():
        layer = next(each for each in layers if is_within(tuple(path), each.path))
        tree = layer.scope.variables()["params"]
        for step in path[len(layer.path) :]:
            tree = tree[step]
        tree[name] = _rounded(tree[name], (*path, name), dtype)


def _rounded(tree: Any, path: Path, dtype: Any) -> Any:
    if (waiting := _unrounded.get(None)) is not None:
        waiting[path] = dtype
        return tree
    return tree if dtype is None else map_leaves(lambda leaf: cast(leaf, dtype), tree)


def _drawing(module: nn.Module, name: str, init_fn: Any, dtype: Any) -> Callable[..., Any]:
    is_new = not module.has_variable("params", name)  # or Linen only asks for the shape

    def draw(*args: Any, **kwargs: Any) -> Any:
        with regions.mark_policy(FLOAT32_POLICY, Origin.INITIALIZER):
            drawn = init_fn(*args, **kwargs)
            return _rounded(drawn, (*module.path, name), dtype) if is_new else drawn

    return draw


def _is_state(module: nn.Module, collection: str) -> bool:
    """Running averages are left to become fp32, since half ones would stall."""
    is_average = collection == "batch_stats" and not isinstance(module, nn.SpectralNorm)
    return collection != "params" and not is_average


class _State(Variable[Any]):
    owner: nn.Module

    @property
    def value(self) -> Any:
        return _read(Variable.value.fget(self), self.owner)  # type: ignore[attr-defined]

    @value.setter
    def value(self, new: Any) -> None:
        old = Variable.value.fget(self)  # type: ignore[attr-defined]
        Variable.value.fset(self, _written(old, new, self.owner))  # type: ignore[attr-defined]


def _read(tree: Any, owner: nn.Module) -> Any:
    if not any(map(is_half, jax.tree.leaves(tree))):
        return tree
    return map_leaves(lambda x: widening.of_state(x, bool(widening.is_on()), owner), tree)


def _written(old: Any, new: Any, owner: nn.Module) -> Any:
    halves = [leaf for leaf in jax.tree.leaves(old) if is_half(leaf)]
    was_widened = halves and (widening.is_on() or not is_half(_read(halves[0], owner)))
    return widening.stored_like(old, new) if was_widened else new
