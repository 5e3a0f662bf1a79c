"""Registering rules in JAX's private tables."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax._src import ad_checkpoint, checkify, config, dispatch
from jax._src.interpreters import remat
from jax._src.interpreters.partial_eval import RecomputeType, ensure_enum
from jax.core import ShapedArray, Trace
from jax.extend.core import JaxprEqn, Primitive
from jax.extend.mlir import ir, lower_with_sharding_in_types
from jax.interpreters import mlir, partial_eval
from jax.sharding import AbstractMesh, AxisType, PartitionSpec

from mpjax._src.util.dtypes import HALF


def treat_as_stock(
    primitive: Primitive, as_stock: Callable[..., tuple[Primitive, slice, dict[str, object]]]
) -> None:
    """Makes both kinds of remat, and hijax, treat `primitive` as they treat one of JAX's own.

    `as_stock(**params)` returns JAX's primitive, the slice of the operands that it takes, and its
    parameters.
    """

    def partial_eval_rule(
        saveable: Callable[..., Any],
        unknown: Sequence[bool],
        present: Sequence[bool],
        eqn: JaxprEqn,
    ) -> Any:
        stock, taken, params = as_stock(**eqn.params)
        missing = [var for var, is_there in zip(eqn.invars, present, strict=True) if not is_there]
        if any(unknown):
            return None, eqn, [True], [True], missing
        choice = saveable(stock, *(atom.aval for atom in eqn.invars[taken]), **params)
        if isinstance(ensure_enum(choice), RecomputeType):
            return eqn, eqn, [False], [True], missing
        return eqn, None, [False], [False], []

    def remat3_rule(
        context: object, *operands: jax.Array, **own_params: object
    ) -> tuple[object, ...]:
        stock, taken, params = as_stock(**own_params)
        is_plain = all(x.dtype in HALF or x.dtype.itemsize == 1 for x in operands[taken][:2])
        # In these cases no remat policy saves the result. On JAX 0.10 `context` is the policy.
        if stock not in remat.rules or not is_plain:
            again = functools.partial(primitive.bind, **own_params)
            out, has_residuals = again(*operands), isinstance(context, Trace)
            return (out, (), lambda _, *args: again(*args)) if has_residuals else (out, again)
        value, *saved, again = remat.rules[stock](context, *operands[taken], **params)

        def recompute(*args: jax.Array) -> jax.Array:
            residuals, operands = args[: len(saved)], args[len(saved) :]
            ours = primitive.bind(*operands, **own_params)
            return ad_checkpoint.primal_left_tangent_right(
                again(*residuals, *operands[taken]), ours
            )

        return value, *saved, recompute

    def is_high(*avals: object, **own_params: object) -> bool:
        stock, taken, params = as_stock(**own_params)
        return stock.is_high(*avals[taken], **params)

    # An unreduced result is a hijax value.
    vars(primitive).update(is_high=is_high, to_lojax=primitive.impl)
    partial_eval.partial_eval_jaxpr_custom_rules[primitive] = partial_eval_rule
    remat.rules[primitive] = remat3_rule


def checkpointed(fn: Callable[..., Any], saved: Primitive | None = None) -> Callable[..., Any]:
    """`jax.checkpoint` for a pass, which saves only the results of one primitive.

    Under `jax_remat3` it would be a hijax primitive, which JAX does not expect in a traced body.
    """

    def run(*args: object) -> object:
        with config.remat3(False):
            return jax.checkpoint(fn, prevent_cse=False, policy=lambda p, *_, **__: p is saved)(
                *args
            )

    return run


def check_through(primitive: Primitive, fn: Callable[..., object]) -> None:
    """Makes `checkify` report the errors of `fn(*operands, **params)` as those of `primitive`."""

    def rule(*args: Any, **params: object) -> tuple[object, object]:
        place = next(n for n, x in enumerate(args) if isinstance(x, checkify.Error))
        context, (error, enabled, *operands) = args[:place], args[place:]
        results = primitive.bind(*operands, **params)
        # `fn` takes types without shardings. XLA drops all of it that no check reads.
        operands = [
            jax.reshard(x, jax.P()) if any(jax.typeof(x).sharding.spec) else x for x in operands
        ]
        with config._check_vma(False):
            jaxpr = jax.make_jaxpr(jax.jit(functools.partial(fn, **params)))(*operands)
            return checkify.checkify_jaxpr(*context, jaxpr, enabled, error, *operands)[0], results

    checkify.error_checks[primitive] = rule


class Devices(NamedTuple):
    """The devices that an operation will be partitioned over. Under `shard_map` there is one."""

    size: int
    mesh: AbstractMesh | None  # `None` if the program's arguments do not share one mesh
    first_spec: PartitionSpec  # the first operand's sharding along the explicit axes
    is_export: bool

    @property
    def auto_mesh(self) -> AbstractMesh | None:
        """The mesh with every axis left to XLA, or `None` if there is nothing to partition over."""
        if self.size == 1 or self.mesh is None:
            return None
        return self.mesh.update_axis_types(dict.fromkeys(self.mesh.axis_names, AxisType.Auto))


def uses_shardy() -> bool:
    """Whether Shardy partitions programs. JAX 0.10 can still be switched to GSPMD."""
    return getattr(jax.config, "jax_use_shardy_partitioner", True)


@contextlib.contextmanager
def without_shardings() -> Iterator[None]:
    """A context for tracing on types that say nothing of the mesh."""
    with jax.sharding.use_abstract_mesh(AbstractMesh((), ())), config._check_vma(False):
        yield


def lower_partitioned(
    primitive: Primitive, fn: Callable[..., object], platform: str | None
) -> None:
    """Lowers `primitive` through `fn(devices, *operands, **params)`.

    The function sees types without shardings.
    """

    def rule(ctx: Any, *operands: ir.Value, **params: object) -> list[ir.Value]:
        context, sharding = ctx.module_context.axis_context, ctx.avals_in[0].sharding
        mesh = getattr(context, "abstract_mesh", None)
        is_export = ctx.module_context.lowering_parameters.for_export
        devices = Devices(getattr(context, "num_devices", 1), mesh, sharding.spec, is_export)
        types = {
            side: [ShapedArray(aval.shape, aval.dtype) for aval in getattr(ctx, side)]
            for side in ("avals_in", "avals_out")
        }
        with without_shardings():
            lower = mlir.lower_fun(functools.partial(fn, devices))
            results = lower(ctx.replace(**types), *operands, **params)
        typed = zip(results, ctx.avals_out, strict=True)
        return [lower_with_sharding_in_types(ctx, result, aval) for result, aval in typed]

    mlir.register_lowering(primitive, rule, platform=platform)
    dispatch.prim_requires_devices_during_lowering.add(primitive)
