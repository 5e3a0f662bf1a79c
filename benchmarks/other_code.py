"""What the benchmarks of other people's train steps share: options, imports and measuring.

Install their code apart from JAX, and without its dependencies:

    pip install --no-deps --target DIR -r benchmarks/requirements-others.txt
    SCRIPT=tunix_step.py benchmarks/compile_for h100 --packages DIR own mpjax
"""

import argparse
import importlib.machinery
import importlib.util
import json
import pathlib
import sys
import time
from unittest import mock

import compilers
import jax


def parser(description, contenders, *, layers):
    result = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    result.add_argument("target", choices=["h100"])
    result.add_argument("contenders", nargs="+", choices=contenders)
    result.add_argument("--packages", metavar="DIR", help="where their code is installed")
    result.add_argument("--layers", type=int, default=layers)
    result.add_argument(
        "--hlo", metavar="FILE", help="save the optimized HLO; {} stands for the contender"
    )
    return result


def parse(parser):
    args = parser.parse_args()
    if args.hlo and len(args.contenders) > 1 and "{}" not in args.hlo:
        parser.error("with several contenders, --hlo needs {} in its name")
    if args.packages:
        sys.path.append(args.packages)
    return args


class _Stubs:
    """An import hook that answers for some packages, and all their modules, with mocks."""

    def __init__(self, names):
        self.prefixes = tuple(f"{name}." for name in names)

    def find_spec(self, name, path=None, target=None):
        if f"{name}.".startswith(self.prefixes):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return mock.MagicMock(name=spec.name, __path__=[])

    def exec_module(self, module):
        pass


def stub(*names):
    """Stands in for libraries that their code imports and the step does not use."""
    sys.meta_path.insert(0, _Stubs(names))


def skip_init(package):
    """Lets a package's modules be imported without its `__init__`, which imports everything."""
    sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))


def measure(args, workload, build):
    """Prints a line for each contender. `build(name)` gives `init`, `step` and the batch's shapes.

    `init()` makes the state, and `step(state, batch)` returns the next state and its metrics.
    """
    for name in args.contenders:
        init, step, batch = build(name)
        state = jax.eval_shape(init)
        start = time.process_time()
        program = compilers.compiled(args.target, jax.jit(step, donate_argnums=0), state, batch)
        seconds = round(time.process_time() - start, 1)
        if args.hlo:
            pathlib.Path(args.hlo.replace("{}", name)).write_text(program.as_text())
        row = {"workload": workload, "contender": name, "layers": args.layers}
        row |= compilers.figures_of(args.target, program) | {"build_s": seconds}
        print(json.dumps(row), flush=True)
        jax.clear_caches()
