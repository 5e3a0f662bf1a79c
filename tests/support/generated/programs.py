"""A program crosses the patterns of the passes, foreign ingredients and transformations.

Its model is a matmul, a few steps and another matmul. Ingredients stand at the joints of the steps
and around them, and a stack of transformations stands around the policy.
"""

import collections
import contextlib
import copy
import dataclasses
import functools
import itertools
import random
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mpjax
from mpjax._src import pipeline
from mpjax._src.attention import kernel_mask
from mpjax._src.fp8 import quantization
from mpjax._src.fused_loss import rewrite as fused_loss_rewrite
from mpjax._src.rewrite.editor import Editor
from support.engine import fuse_small_losses
from support.generated import attention_steps, loss_steps, magnitude_steps, repetition_steps, steps
from support.generated.draw import Draw, Setting
from support.generated.ingredients import INGREDIENTS, WRAPPERS
from support.generated.transformations import DERIVATIVES, OTHERS, TRANSFORMATIONS, times
from support.helpers import residuals
from support.oracle.comparison import Reference, on_grid

PASSES = [each.name for each in pipeline.PASSES]
# (vmap, batch, time, features). Equal sizes hide wrong axes, and different ones expose them.
SHAPES = [(8, 8, 8, 8), (3, 5, 6, 8), (3, 5, 6, 8)]
# Each option with how often it is drawn, and the steps in which it has an effect.
OPTIONS = {
    "activations=half": (
        0.4,
        [*[steps.stream, steps.stacked_scan, steps.scaled_stream] * 3, *repetition_steps.STEPS],
    ),
    "attention=fused": (0.45, attention_steps.STEPS),
    "compute=float8": (0.1, [steps.wide]),
    "gradients=off": (0.15, []),
    "gradients=scaled": (0.35, []),
    "loss=fused": (0.3, [loss_steps.token_loss]),
    "params=keep": (0.15, [steps.often_read, steps.recurrent_scan, steps.dense, steps.norm]),
    "output=half": (0.2, []),
    "passes=minimal": (0.15, []),
}
# Without these, a policy must give the results of `passes=minimal`.
OPTIMISATIONS = {"activations=half", "attention=fused", "loss=fused"}
EXPONENTS = [0, 0, 0, -24, -24, -16, -10, 10, 16, 24]  # of the size of a cotangent


def _options(rng):
    drawn = [option for option, (rate, _) in OPTIONS.items() if rng.random() < rate]
    dropped = {"gradients=scaled"} if "gradients=off" in drawn else set()
    if rng.random() < 0.35:  # the default is what most programs run
        dropped |= OPTIMISATIONS | {"passes=minimal"}
    elif OPTIMISATIONS.intersection(drawn):
        dropped.add("passes=minimal")
    return [option for option in drawn if option not in dropped]


def _wrapper(rng, step):
    name = rng.choice([*[""] * 9, *WRAPPERS])
    # The sums in a backward rule are the model's own arithmetic, which stays as it is written.
    return "" if (name, step) == ("custom_vjp", steps.often_read) else name


def _stack(rng, most_derivatives):
    """Innermost first."""
    stack = [rng.choice(list(OTHERS)) for _ in range(rng.choice([0, 0, 1, 1, 1, 2]))]
    for _ in range(min(rng.choice([0, 1, 1, 1, 1, 1, 2]), most_derivatives)):
        place = rng.choice([len(stack), len(stack), rng.randint(0, len(stack))])
        stack.insert(place, rng.choice(["grad", "grad", "grad", "jvp"]))
    return stack


class Program:
    def __init__(self, seed, attempt=0):
        rng = random.Random(f"{seed}/{attempt}")
        self.seed, self.name, self.options = seed, f"{seed}/{attempt}", _options(rng)
        is_float8 = "compute=float8" in self.options
        self.half = jnp.dtype("bfloat16" if is_float8 or rng.random() < 0.55 else "float16")
        if self.half != jnp.float16:
            self.options = [each for each in self.options if not each.startswith("gradients=")]
        self.policy = ",".join([f"mixed_{self.half}", *self.options]).replace(
            "output=half", f"output={self.half}"
        )
        if seed % 2 and OPTIMISATIONS.intersection(self.options):  # the same, from a `fast_` preset
            others = [x for x in self.policy.split(",")[1:] if x not in OPTIMISATIONS]
            off = [f"{x.partition('=')[0]}=off" for x in sorted(OPTIMISATIONS - set(self.options))]
            self.policy = ",".join([f"fast_{self.half}", *others, *off])
        self.stack = _stack(rng, 1 if is_float8 else 2)  # fp8 has no second derivative
        self.setting = Setting(
            tuple(rng.sample(list(INGREDIENTS), rng.choice([1, 2, 2]))),
            rng.choice([0, 0.15, 0.4]),
            derivatives=sum(name in DERIVATIVES for name in self.stack),
            sums_in_float32=not {"params=keep", "passes=minimal"} <= set(self.options),
        )
        wanted = [rng.choice(each) for option in self.options if (each := OPTIONS[option][1])]
        pool = [*steps.STEPS, *attention_steps.STEPS, *repetition_steps.STEPS]
        pool += [] if "activations=half" in self.options else magnitude_steps.STEPS
        others = rng.choices(pool, k=2)
        chosen = [*wanted[::-1], *others][: max(len(wanted), rng.choice([1, 2, 2]))]
        self.plan = [
            (step, _wrapper(rng, step), rng.randrange(n + 1)) for n, step in enumerate(chosen)
        ]
        self.mapped, *self.shape = rng.choice(SHAPES)
        self.axis = rng.choice([*[None] * 8, 0, 1, 2, 3])  # of a vmap inside the policy
        self.stem = rng.choice(["", "", "relu"])
        self.memory = rng.choice([None, None, None, None, "returned", "written"])
        # Under `params=keep`, half inputs would make all the model's own arithmetic half.
        is_kept = "params=keep" in self.options
        self.half_inputs = not is_kept and rng.random() < (0.7 if self.memory else 0.15)
        is_stacked = any(step is steps.stacked_scan for step in chosen)
        self.half_weights = is_kept or rng.random() < (0.5 if is_stacked else 0.1)
        self.has_own_float16 = self.half == jnp.float16 and (
            self.half_inputs or self.half_weights or "output=half" in self.options
        )
        self._draw_gradients(rng)
        self.logs = collections.defaultdict(list)

    def _draw_gradients(self, rng):
        """Chooses who takes each gradient, and the size of its cotangents."""
        if self.has_own_float16 and "gradients=scaled" in self.options:  # then it is a custom_vjp
            self.stack = ["grad" if name == "jvp" else name for name in self.stack]
            if any("vmap" in name for name in self.stack):  # which maps its derivative's effects
                kept = ("effect" if "effect" in x else x for x in self.setting.ingredients)
                self.setting = dataclasses.replace(self.setting, ingredients=tuple(kept))
        places = [n for n, name in enumerate(self.stack) if name == "grad"]
        exponents = [0] if self.has_own_float16 or "gradients=off" in self.options else EXPONENTS
        if "soft_clip" in self.setting.ingredients:
            exponents = [n for n in exponents if n <= 0]  # or it gives signs, which rounding flips
        self.sizes = {n: 2.0 ** rng.choice(exponents) for n in places}
        is_last = places and "jvp" not in self.stack[places[-1] :]
        if is_last and rng.random() < (0.3 if self.half == jnp.float16 else 0.1):
            # Its one scale serves only its own cotangents, and lies between 1 and 2^24.
            size = 2.0 ** rng.choice([max(n, -20) for n in exponents if n <= 0])
            self.stack[places[-1]] = "mpjax.grad"
            self.sizes = {**dict.fromkeys(places, 1.0), places[-1]: size}
        self.factor = 1.0  # of the results, inside the policy
        if places and self.memory != "written" and rng.random() < 0.4:
            self.factor, self.sizes[places[0]] = self.sizes[places[0]], 1.0
        self.setting = dataclasses.replace(self.setting, in_reverse=bool(places))

    @classmethod
    def valid(cls, seed):
        """The seed's first program that JAX itself can run, with its reference."""
        for attempt in itertools.count():
            program = cls(seed, attempt)
            args = program.args()
            any_size = {program.factor, *program.sizes.values()} != {1.0}
            try:
                return program, Reference(program.plain(), args, any_size=any_size)
            except Exception:  # such as forward mode through a custom_vjp, or a NaN
                if attempt == 20:
                    raise

    def __str__(self):
        halves = [name for name in ("half_inputs", "half_weights") if getattr(self, name)]
        mapped = [] if self.axis is None else [f"vmap({self.axis}) inside"]
        sizes = {n: f"(2^{np.log2(size):.0f})" for n, size in self.sizes.items() if size != 1}
        stack = [name + sizes.get(n, "") for n, name in enumerate(self.stack)]
        factor = f" times 2^{np.log2(self.factor):.0f}" if self.factor != 1 else ""
        around = " of ".join([*stack[::-1], self.policy + factor])
        lines = [
            f"seed {self.name}: {', '.join([around, f'x{self.shape}', *halves, *mapped])}",
            f"v0 = {self.stem}(x @ first)",
        ]
        for n, (step, wrapper, earlier) in enumerate(self.plan):
            name = f"{wrapper}({step.__name__})" if wrapper else step.__name__
            lines.append(f"v{n + 1} = {name}(v{n}, v{earlier})  # {', '.join(self.logs[n])}")
        if self.memory:
            lines.append(f"memory is {self.memory}  # {', '.join(self.logs['memory'])}")
        return "\n  ".join(lines)

    def check(self, reference, **options):
        """Returns the largest error as a share of the error allowed, and the passes that fired."""
        has_island = any(step is steps.island for step, *_ in self.plan)
        also = ["f32"] if has_island else []
        if "compute=float8" in self.options:
            also += ["f8E4M3FN", "f8E5M2"]
            options["quantised"] = list(map(self.plain, self._quantised_layers()))
        if not {*OPTIMISATIONS, "passes=minimal"}.intersection(self.options):
            options["minimal"] = self.converted(f"{self.policy},passes=minimal")
        with _watching_passes(self.seed % 3 == 0) as fired, warnings.catch_warnings():
            warnings.filterwarnings(
                "error", "mpjax found|.*own float16|.*float16 values of its own"
            )
            warnings.filterwarnings("ignore", "mpjax found (no )?attention|.*fuse its loss|.*fp8")
            warnings.filterwarnings("ignore", ".*gradients=.*no effect")
            if self.has_own_float16:
                warnings.filterwarnings("ignore", ".*own float16|.*float16 values of its own")
            converted = self.converted(self.policy)
            return reference.judge(converted, self.policy, also=also, **options), fired

    def residual_bytes(self, least_rank, *left_out):
        """What the program keeps for a backward pass, at a length where fusing should gain."""
        self.shape, self.stack = (
            [self.shape[0], 256, self.shape[2]],
            [x for x in self.stack if x in OTHERS],
        )
        self.sizes = {}
        kept = (x for x in self.options if x not in (*left_out, "output=half"))
        fn = self.converted(",".join([f"mixed_{self.half}", *kept]))
        with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
            patch.setattr(fused_loss_rewrite, "MIN_LOGITS", loss_steps.LEAST_LOGITS)
            kept = residuals(fn, *self.args())
        counted = (x for x in kept if x.shape.count(256) >= least_rank and x.dtype != bool)
        return sum(x.size * x.dtype.itemsize for x in counted)

    def check_sizes(self):
        """A fused option keeps no more than the program does without it.

        A kernel for attention needs its result, its logsumexp and the model's masks. So there only
        the floating arrays that are quadratic in the length count.
        """
        if any(step is repetition_steps.overlapping_pools for step, *_ in self.plan):
            return  # its window must hold all the tokens
        for option in {"attention=fused", "loss=fused"}.intersection(self.options):
            rank = 2 * (option == "attention=fused")
            try:
                plain = copy.copy(self).residual_bytes(rank, option)
            except NotImplementedError:  # such as an effect in a checkpoint, which has no gradient
                return
            fused = copy.copy(self).residual_bytes(rank)
            assert fused <= plain, f"{option} keeps {fused:,} bytes in place of {plain:,}"

    def converted(self, policy):
        return self._transformed(functools.partial(self._converted, policy), is_converted=True)

    def plain(self, quantised=()):
        setting = dataclasses.replace(self.setting, quantised=quantised)
        return self._transformed(functools.partial(self._plain, setting), is_converted=False)

    def _quantised_layers(self):
        """Each choice of the layers of `wide` that docs/options.md allows to run in fp8."""
        n, wrapper = next((n, each[1]) for n, each in enumerate(self.plan) if each[0] is steps.wide)
        if wrapper.startswith("custom_"):
            return [()]
        # An ingredient may make a weight of several arrays, and a mapped branch may batch it.
        is_touched = any(entry.startswith("at-weight") for entry in self.logs[n])
        is_batched = wrapper == "cond" and self.axis is not None
        is_traced_whole = "mpjax.grad" in self.stack and any("fused" in x for x in self.options)
        is_batched |= is_traced_whole and "vmap-of-weights" in self.stack
        return [(0, 1), (), (0,), (1,)] if is_touched or is_batched else [(0, 1)]

    def _transformed(self, fn, is_converted):
        for n, name in enumerate(self.stack):
            options = {"is_converted": is_converted} if name == "mpjax.grad" else {}
            if n in self.sizes:
                inside = self.factor if n == min(self.sizes) else 1.0
                options |= {"outside": self.sizes[n], "inside": inside}
            fn = TRANSFORMATIONS[name](fn, **options)
        return fn

    def _converted(self, policy, weights, inputs):
        setting, inputs = dataclasses.replace(self.setting, is_converted=True), dict(inputs)
        results = mpjax.autocast(self._model, policy)(setting, weights, inputs)
        return {**results, **({"memory": inputs["memory"]} if self.memory == "written" else {})}

    def _plain(self, setting, weights, inputs):
        weights, wide = _cast((weights, inputs), jnp.float32)
        results = self._model(setting, weights, wide)
        results = _cast(results, self.half if "output=half" in self.options else jnp.float32)
        if self.memory == "written":
            results["memory"] = wide["memory"].astype(inputs["memory"].dtype)
        return results

    def args(self):
        weights = {
            "first": on_grid(self.seed + 1, (8, 8), 1 / 4, 3),
            "last": on_grid(self.seed + 2, (8, 6), 1 / 4, 2),
        }
        value = jax.ShapeDtypeStruct(self.shape, np.float32)
        for n in range(len(self.plan)):
            created = weights[f"v{n + 1}"] = []
            jax.eval_shape(lambda x, n=n, w=created: self._step(self.setting, n)(w, x, x, x), value)
        shape = self.shape if self.axis is None else [self.mapped, *self.shape]
        inputs = {"x": on_grid(self.seed, shape, 1 / 2, 2)}
        if self.memory:
            inputs["memory"], weights["memory"] = on_grid(self.seed + 3, self.shape, 1 / 2, 2), []
            jax.eval_shape(lambda x: self._remember(self.setting, weights, x, x, x), value)
        return (
            _cast(weights, self.half if self.half_weights else np.float32),
            _cast(inputs, self.half if self.half_inputs else np.float32),
        )

    def _model(self, setting, weights, inputs):
        def all_steps(data, x):
            values = [x]
            for n, (_, wrapper, earlier) in enumerate(self.plan):
                step = WRAPPERS[wrapper](self._step(setting, n))
                values.append(step(weights[f"v{n + 1}"], data, values[-1], values[earlier]))
            return values[-1]

        data = inputs["x"]
        x = data @ weights["first"]  # exact in half, so this ReLU needs no offset
        if self.stem:
            # In a second derivative of a scan, JAX 0.10 itself drops ReLU's rule for a tie.
            x = jax.nn.relu(x + 1 / 16 if setting.derivatives > 1 else x)
        if self.axis is None:
            x = all_steps(data, x)
        else:
            x = jax.vmap(all_steps, (0, self.axis))(data, jnp.moveaxis(x, 0, self.axis))
        results = {"result": x @ weights["last"]}
        if self.memory:
            data, x = (data, x) if self.axis is None else (data[0], x[0])
            memory, results["read"] = self._remember(setting, weights, data, x, inputs["memory"])
            (inputs if self.memory == "written" else results)["memory"] = memory
        return times(results, self.factor)

    def _draw(self, setting, name, weights, data):
        draw = Draw(f"{self.name}/{name}", weights, data, setting)
        self.logs[name] = draw.log
        return draw

    def _step(self, setting, n):
        def step(weights, data, x, y):
            draw = self._draw(setting, n, weights, data)
            return draw.closed(self.plan[n][0])(draw, x, y)

        return step

    def _remember(self, setting, weights, data, x, memory):
        draw = self._draw(setting, "memory", weights["memory"], data)
        return draw.closed(steps.remember)(draw, x, memory)


def _cast(tree, dtype):
    return jax.tree.map(lambda x: x.astype(dtype), tree)


@contextlib.contextmanager
def _watching_passes(branches):
    """Yields the names of the passes that change a jaxpr."""
    fired, finish = set(), Editor.finish

    def watched(editor):
        graph = finish(editor)
        fired.update([editor._name] if graph is not editor.graph else [])
        return graph

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Editor, "finish", watched)
        patch.setattr(quantization, "MIN_WIDTH", steps.WIDE)
        fuse_small_losses(patch, loss_steps.LEAST_LOGITS)
        patch.setattr(kernel_mask, "MIN_KEYS_TO_BRANCH", 0 if branches else 512)
        yield fired
