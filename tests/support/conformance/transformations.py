"""JAX's transformations, each from a program to its variants. The first variant is the usual one.

Tangents and cotangents become operands, so that the next transformation acts on them too.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax

LANES = 2  # of a vmap, a scan or a mesh axis


def grid(seed, *shape):
    """Values that are exact even in e5m2."""
    return np.random.RandomState(seed).choice(np.float32([-4, -3, -2, -1, 1, 2, 3, 4]), shape) / 4


@dataclasses.dataclass(frozen=True)
class Program:
    label: str  # such as "grad[0,1](vmap[1](f))", with the operands that each acts on
    transform: Callable  # from the case's function to this one, which returns a list
    args: list
    shapes: list  # of the results
    linear: list  # pairs of some operands, and the results that are linear in them
    own: int  # how many of the operands are the case's
    meaning: str = "f"  # the label, less what changes no value

    def then(self, name, chosen, wrap, keeps_values=False, **changes):
        name += "" if chosen is None else f"[{','.join(map(str, chosen))}]"
        return dataclasses.replace(
            self,
            label=f"{name}({self.label})",
            meaning=self.meaning if keeps_values else f"{name}({self.meaning})",
            transform=lambda fn: wrap(self.transform(fn)),
            **changes,
        )

    @property
    def floats(self):
        return [n for n, x in enumerate(self.args) if x.dtype == np.float32]

    def directions(self, shapes):
        return [grid(100 + len(self.args) + n, *shape) for n, shape in enumerate(shapes)]

    def in_lanes(self, chosen):
        """The operands, with another value in each lane for those chosen."""
        return [
            np.stack([x, _another(x, self.meaning.count("("))]) if n in chosen else x
            for n, x in enumerate(self.args)
        ]

    @property
    def shapes_in_lanes(self):
        return [(LANES, *shape) for shape in self.shapes]


def _another(x, depth):
    """A mask keeps its kinds of rows. A float changes its size, and so its scale in fp8."""
    x = np.roll(x, 1 + depth, range(x.ndim))
    return x / -2 if x.dtype == np.float32 else x


def _of(fn, args, chosen):
    """As a function of the chosen operands alone."""

    def partial(*values):
        given = dict(zip(chosen, values, strict=True))
        return fn(*(given.get(n, x) for n, x in enumerate(args)))

    return partial


def _subsets(program):
    """Of the operands, from all to none. Tangents and cotangents count as one."""
    groups = [[n] for n in range(program.own)] + [list(range(program.own, len(program.args)))]
    groups = [group for group in groups if group]
    sizes = range(len(groups), -1, -1)
    picks = (pick for size in sizes for pick in itertools.combinations(groups, size))
    return [[n for group in pick for n in group] for pick in picks]


def _moving(program):
    """All floats, and each alone, which leaves symbolic zeros for the others."""
    floats = program.floats
    return [floats, *([n] for n in floats if len(floats) > 1)]


def jit(program, _):
    yield program.then("jit", None, jax.jit, keeps_values=True)


def checkpoint(program, partner):
    yield program.then("checkpoint", None, jax.checkpoint, keeps_values=True)
    for name in ("dots_saveable", "everything_saveable") if partner is grad else ():
        wrap = functools.partial(jax.checkpoint, policy=getattr(jax.checkpoint_policies, name))
        yield program.then("checkpoint", [name], wrap, keeps_values=True)


def vmap(program, _):
    for chosen in _subsets(program):
        # Unless all are mapped, odd operands have their lanes last, and the rules must move them.
        last = -(len(chosen) < len(program.args))
        axes = [n % 2 * last if n in chosen else None for n in range(len(program.args))]
        pairs = zip(program.in_lanes(chosen), axes, strict=True)
        yield program.then(
            "vmap",
            chosen,
            functools.partial(jax.vmap, in_axes=tuple(axes), axis_size=LANES),
            args=[np.moveaxis(x, 0, axis) if axis else x for x, axis in pairs],
            shapes=program.shapes_in_lanes,
        )


def jvp(program, _):
    count, results = len(program.args), len(program.shapes)
    for chosen in _moving(program):

        def wrap(fn, chosen=chosen):
            def run(*args):
                moving = tuple(args[n] for n in chosen)
                values, tangents = jax.jvp(_of(fn, args[:count], chosen), moving, args[count:])
                return [*values, *tangents]

            return run

        place = {n: count + m for m, n in enumerate(chosen)}
        still = [
            ([*ins, *(place[n] for n in ins if n in place)], [*outs, *(results + n for n in outs)])
            for ins, outs in program.linear
        ]
        yield program.then(
            "jvp",
            chosen,
            wrap,
            args=[*program.args, *program.directions(program.args[n].shape for n in chosen)],
            shapes=program.shapes * 2,
            linear=[(list(place.values()), range(results, 2 * results)), *still],
        )


def grad(program, _):
    count, results = len(program.args), len(program.shapes)
    for chosen in _moving(program):

        def wrap(fn, chosen=chosen):
            def run(*args):
                def loss(moving):
                    values = _of(fn, args[:count], chosen)(*moving)
                    return sum(map(jnp.sum, map(jnp.multiply, values, args[count:]))), values

                gradients, values = jax.grad(loss, has_aux=True)([args[n] for n in chosen])
                return [*values, *gradients]

            return run

        place = {n: results + m for m, n in enumerate(chosen)}
        still = [
            (ins, [*outs, *(place[n] for n in chosen if n not in ins)])
            for ins, outs in program.linear
        ]
        yield program.then(
            "grad",
            chosen,
            wrap,
            args=[*program.args, *program.directions(program.shapes)],
            shapes=[*program.shapes, *(program.args[n].shape for n in chosen)],
            linear=[(range(count, count + results), list(place.values())), *still],
        )


def linear_transpose(program, _):
    """There is no variant if the program is linear in nothing."""
    for ins, outs in program.linear:
        fixed = [n for n in range(len(program.args)) if n not in ins]

        def wrap(fn, ins=ins, outs=outs, fixed=fixed):
            def run(*args):
                given = dict(zip(fixed, args, strict=False))
                whole = _of(fn, [given.get(n) for n in range(len(program.args))], ins)

                def linear(*values):
                    results = whole(*values)
                    return [results[n] for n in outs]

                # The operands are typed as the cotangents are, under a shard_map too.
                zero = 0 * sum(x.sum() for x in args).astype(jnp.float32)
                like = [jnp.broadcast_to(zero, program.args[n].shape) for n in ins]
                return list(
                    jax.linear_transpose(linear, *like)([zero + x for x in args[len(fixed) :]])
                )

            return run

        cotangents = program.directions(program.shapes[n] for n in outs)
        yield program.then(
            "linear_transpose",
            ins,
            wrap,
            args=[*(program.args[n] for n in fixed), *cotangents],
            shapes=[program.args[n].shape for n in ins],
            linear=[(range(len(fixed), len(fixed) + len(outs)), range(len(ins)))],
            own=sum(n < program.own for n in fixed),
        )


def scan(program, partner):
    """Over all operands; or with one float as the carry, and the others as constants."""

    def scanned(fn):
        return lambda *args: lax.scan(lambda _, xs: (None, fn(*xs)), None, args)[1]

    def carried(fn):
        def run(*args):
            turn = _of(fn, args, [first])
            return lax.scan(lambda x, _: (-x, turn(x)), args[first], length=LANES)[1]

        return run

    every, shapes, first = range(len(program.args)), program.shapes_in_lanes, program.floats[0]
    yield program.then("scan", every, scanned, args=program.in_lanes(every), shapes=shapes)
    if partner in (jvp, grad, linear_transpose):
        yield program.then("scan", ["carry"], carried, shapes=shapes)


def shard_map(program, partner):
    """An operand that is not chosen is replicated, so its gradient is summed over the devices."""
    names = ("inner", "outer") if partner is shard_map else ("inner",)
    axis = names["shard_map" in program.label]
    mesh = jax.make_mesh((LANES,) * len(names), names, (jax.sharding.AxisType.Auto,) * len(names))
    every = range(len(program.args))
    alone = [[n, *every[program.own :]] for n in range(program.own) if program.own > 1]
    # Inside, a tangent would have to vary as its operand does.
    varies = partner in (jvp, grad, linear_transpose) and "jvp" not in program.label
    for chosen in [every, *alone * varies]:

        def wrap(fn, chosen=chosen):
            def on_one_device(*shards):
                own = (x[0] if n in chosen else x for n, x in enumerate(shards))
                return [result[None] for result in fn(*own)]

            return jax.shard_map(
                on_one_device,
                mesh=mesh if axis == names[-1] else None,
                in_specs=tuple(P(axis) if n in chosen else P() for n in range(len(program.args))),
                out_specs=P(axis),
                axis_names={axis},
            )

        args, shapes = program.in_lanes(chosen), program.shapes_in_lanes
        yield program.then("shard_map", chosen, wrap, args=args, shapes=shapes)


ALL = {
    each.__name__: each
    for each in (jit, vmap, jvp, grad, linear_transpose, checkpoint, scan, shard_map)
}


def pairs(program, outer, inner):
    """Every variant of each, with the usual variant of the other."""
    outer, inner = ALL[outer], ALL[inner]
    for n, once in enumerate(inner(program, outer)):
        yield from itertools.islice(outer(once, inner), 1 if n else None)
