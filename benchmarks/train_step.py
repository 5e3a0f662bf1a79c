"""A whole AdamW train step: mpjax beside fp32, converting by hand, and the jmp recipe.

With the target `local` it is timed on this machine's default device, at full size on a GPU or TPU,
and printed as a Markdown table. For `h100` and `v5e`, which only compile and print lines of JSON,
start it with ./compile_for.
"""

import argparse
import functools
import importlib.metadata
import json
import re
import time

import clock
import compilers
import jax
import jax.numpy as jnp
import optax
from contenders import NAMES, Contender
from workloads import MODELS, applies, workload

from mpjax._src.fp8 import quantization

# Every contender runs on the first, so the time limit can cost only later models.
TIMED_BY_DEFAULT = "llama", "gpt", "resnet"
COLUMNS = "Model", "Contender", "Step, ms", "Over hand-bf16", "Temporary MiB", "First call, s"
# A word in a contender's name, what its compiled step should hold, and the remark if it does not.
PROMISES = ("fused", "fmha|tpu_custom_call", "no fused kernel"), ("fp8", "f8e4m3", "no fp8")


def print_compiled(target, models, names, devices):
    for model in models:
        build, x, y = workload(model, small=False)
        for name in (name for name in names if applies(name, model, target == "h100")):
            contender = Contender(name, build)
            if devices > 1:
                program = compilers.fully_sharded(target, devices, contender, x, y)
            else:
                state = jax.eval_shape(contender.init, x)
                program = compilers.compiled(target, contender.step, state, x, y)
            found = compilers.figures_of(target, program)
            print(
                json.dumps({"target": target, "model": model, "contender": name, **found}),
                flush=True,
            )


def random_batch(seed, x, y):
    x_key, y_key = jax.random.split(jax.random.key(seed))
    labels = jax.random.randint(y_key, y.shape, 0, 1000)
    if x.dtype == jnp.int32:
        return jax.random.randint(x_key, x.shape, 0, 1000), labels
    return jax.random.normal(x_key, x.shape), labels


def label(name, compiled):
    """Says so where the device has made a contender run without its option."""
    text = compiled.as_text()
    missing = [remark for word, op, remark in PROMISES if word in name and not re.search(op, text)]
    return f"{name} ({', '.join(missing)})" if missing else name


def timed(contenders, params, batch, rounds):
    """For each: its label, the median step in ms, the compiler's MiB, and the first call in s."""
    states = {each: jax.jit(each.init)(batch[0], params=params) for each in contenders}

    def step(contender):
        states[contender], loss = contender.step(states[contender], *batch)
        return states[contender], loss

    calls = {each: functools.partial(step, each) for each in contenders}
    for each, (first, median) in clock.interleaved(calls, rounds).items():
        compiled = each.step.lower(states[each], *batch).compile()
        memory = compiled.memory_analysis().temp_size_in_bytes / 2**20
        yield each, (label(each.name, compiled), 1e3 * median, memory, first)


def gradient_error(contender, exact, params, batches):
    """With XLA made to round wherever the program says so, as it may not on a CPU."""

    def gradients(each, params, batch):
        return each.gradients(each.init(batch[0], params=params), *batch)[1]

    @functools.partial(jax.jit, compiler_options={"xla_allow_excess_precision": False})
    def squares(params, batch):
        with jax.default_matmul_precision("highest"):
            expected = gradients(exact, params, batch)
        difference = optax.tree.sub(gradients(contender, params, batch), expected)
        return jnp.stack([optax.tree.norm(x, squared=True) for x in (difference, expected)])

    error, size = sum(squares(params, batch) for batch in batches)
    return float(jnp.sqrt(error / size))


def rows(model, args, deadline):
    is_cpu, has_cudnn = jax.default_backend() == "cpu", "NVIDIA" in jax.devices()[0].device_kind
    build, x, y = workload(model, small=is_cpu)
    batches, exact = [random_batch(seed, x, y) for seed in range(8)], Contender("fp32", build)
    params = jax.jit(lambda x: exact.init(x)[0])(batches[0][0])
    names = [name for name in args.contenders if applies(name, model, has_cudnn)]
    names.sort(key=lambda name: name != "hand-bf16")
    if not names:
        yield [model, "none of these contenders applies"]
        return
    baseline = None
    # A CPU's speed drifts, so its steps are interleaved. A device has room for one state at a time.
    for group in [names] if is_cpu else [[name] for name in names]:
        if time.monotonic() > deadline:
            yield from ([model, name, "out of time"] for name in group)
            continue
        try:
            found = dict(
                timed([Contender(n, build) for n in group], params, batches[0], args.rounds)
            )
            errors = {
                each: [f"{gradient_error(each, exact, params, batches):.3g}"]
                for each in found
                if args.gradient_error
            }
        except RuntimeError as error:
            # One that does not fit the device, or has no kernel there, must not cost the others.
            yield from ([model, name, str(error).partition("\n")[0][:80]] for name in group)
            continue
        for each, (name, step, memory, first) in found.items():
            baseline = step if each.name == "hand-bf16" else baseline
            ratio = f"{step / baseline:.2f}" if baseline else ""
            row = [model, name, f"{step:.1f}", ratio, f"{memory:.0f}", f"{first:.1f}"]
            yield row + errors.get(each, [])


def print_timed(args):
    deadline = time.monotonic() + 60 * args.minutes
    device, packages = jax.devices()[0], ("jax", "jaxlib", "flax", "optax")
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    size = "full size"
    if device.platform == "cpu":
        size = "the small sizes and with fp8 emulated"
        quantization.MIN_WIDTH //= 4  # as the models' widths are
    print(f"On {device.device_kind}, at {size}, with {versions}.")
    print(f"Times are by the clock (median of {args.rounds}). Memory is the compiler's figure.")
    print("fp32 has JAX's default precision: TF32 from Ampere on, and one bf16 pass on a TPU.\n")
    columns = [*COLUMNS, "Gradient error"] if args.gradient_error else COLUMNS
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for model in args.models or TIMED_BY_DEFAULT:
        for row in rows(model, args, deadline):
            print(f"| {' | '.join(row + [''] * (len(columns) - len(row)))} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", nargs="?", default="local", choices=["local", "h100", "v5e"])
    parser.add_argument("--devices", type=int, default=1, help="to compile for, fully sharded")
    parser.add_argument("--models", nargs="+", choices=MODELS)
    parser.add_argument("--contenders", nargs="+", default=NAMES, choices=NAMES)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--minutes", type=float, default=6.5, help="begin nothing after these")
    parser.add_argument("--gradient-error", action="store_true", help="measure that too")
    args = parser.parse_args()
    if args.target == "local":
        print_timed(args)
    else:
        print_compiled(args.target, args.models or MODELS, args.contenders, args.devices)


if __name__ == "__main__":
    main()
