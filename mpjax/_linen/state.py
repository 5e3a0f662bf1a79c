"""What a Linen module reads and stores through `param` and `variable`."""

import contextlib
import contextvars
from collections.abc import Iterator

import flax.linen as nn
import jax
from flax.core.scope import Variable
from jax.typing import DTypeLike

from mpjax import _batchnorm
from mpjax._boundary import widening
from mpjax._compat import flax_internals
from mpjax._context import setting
from mpjax._dtypes import PyTree, cast, widen
from mpjax._engine.jaxprs import regions
from mpjax._engine.jaxprs.regions import Origin
from mpjax._linen.shadowing import shadowing
from mpjax._policy import FLOAT32_POLICY
from mpjax._rules import Path, is_within
from mpjax._trees import Function, map_leaves

# The paths of new parameters that are yet to be rounded, and the dtype for each.
_unrounded = contextvars.ContextVar[dict[Path, DTypeLike | None]]("unrounded")


def governing(
    module: nn.Module, param_dtype: DTypeLike | None
) -> contextlib.AbstractContextManager[None]:
    """New parameters are stored in `param_dtype`. Half parameters and state may be read as fp32."""
    cls = type(module)

    def param(name: str, init_fn: Function, *args: object, **kwargs: object) -> PyTree:
        draw = _drawing(module, name, init_fn, param_dtype)
        return widening.read_parameters(cls.param(module, name, draw, *args, **kwargs))

    def variable(
        col: str, name: str, init_fn: Function | None = None, *args: object, **kwargs: object
    ) -> object:
        if col == "params" and init_fn is not None:
            init_fn = _drawing(module, name, init_fn, param_dtype)
        found = cls.variable(module, col, name, init_fn, *args, **kwargs)
        if type(found) is Variable and col != "params":
            found.__class__, vars(found)["owner"] = _State, module
        return found

    def get_variable(col: str, *args: PyTree, **kwargs: PyTree) -> object:
        value = cls.get_variable(module, col, *args, **kwargs)
        return widening.read_state(value, module) if _is_state(module, col) else value

    def put_variable(col: str, name: str, value: object) -> None:
        old: PyTree = cls.get_variable(module, col, name)
        cls.put_variable(module, col, name, _written(module, col, old, value))

    return shadowing(
        module,
        param=param,
        variable=variable,
        get_variable=get_variable,
        put_variable=put_variable,
    )


@contextlib.contextmanager
def rounding_afterwards(module: nn.Module) -> Iterator[None]:
    """For a module that transforms the new parameters of its layers before they are stored."""
    with setting(_unrounded, dict[Path, DTypeLike | None]()) as dtypes:
        yield
    layers = flax_internals.with_field_modules(module)
    for (*path, name), dtype in dtypes.items():
        layer = next(each for each in layers if is_within(tuple(path), each.path))
        tree: PyTree = flax_internals.scope_of(layer).variables()["params"]
        for step in path[len(layer.path) :]:
            tree = tree[step]
        tree[name] = _rounded(tree[name], (*path, name), dtype)


def _rounded(tree: PyTree, path: Path, dtype: DTypeLike | None) -> object:
    if (waiting := _unrounded.get(None)) is not None:
        waiting[path] = dtype
        return tree
    return tree if dtype is None else map_leaves(lambda leaf: cast(leaf, dtype), tree)


def _drawing(module: nn.Module, name: str, init_fn: Function, dtype: DTypeLike | None) -> Function:
    is_new = not module.has_variable("params", name)  # or Linen only asks for the shape

    def draw(*args: object, **kwargs: object) -> object:
        with regions.mark_policy(FLOAT32_POLICY, Origin.INITIALIZER):
            drawn = init_fn(*args, **kwargs)
            return _rounded(drawn, (*module.path, name), dtype) if is_new else drawn

    return draw


def _is_state(module: nn.Module, collection: str) -> bool:
    """Running averages are left to become fp32, since half ones would stall."""
    is_average = collection == "batch_stats" and not isinstance(module, nn.SpectralNorm)
    return collection != "params" and not is_average


def _written(module: nn.Module, collection: str, old: PyTree, new: PyTree) -> PyTree:
    if _is_state(module, collection):
        new = widening.written_state(old, new, module)
    elif collection == "batch_stats" and isinstance(module, nn.BatchNorm) and old is not None:
        new = jax.tree.map(_batchnorm.last_finite, new, old)
    return _batchnorm.marked(new, old) if collection == "batch_stats" else new


class _State(Variable[PyTree]):
    owner: nn.Module

    @property
    def value(self) -> object:
        value = Variable.value.fget(self)  # type: ignore[attr-defined]
        if _is_state(self.owner, self.collection):
            return widening.read_state(value, self.owner)
        # Even those of a checkpoint in half.
        return map_leaves(widen, value) if isinstance(self.owner, nn.BatchNorm) else value

    @value.setter
    def value(self, new: PyTree) -> None:
        old = Variable.value.fget(self)  # type: ignore[attr-defined]
        Variable.value.fset(self, _written(self.owner, self.collection, old, new))  # type: ignore[attr-defined]
