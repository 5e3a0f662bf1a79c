"""The layers of docs/architecture.md, and what each may import."""

import ast
import graphlib
import os
import pathlib
import re
import subprocess
import sys

import pytest

import mpjax

PACKAGE = pathlib.Path(mpjax.__file__).parent
# Each module's syntax tree, by its dotted name. A package has the name of its folder.
TREES = {
    ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): (
        ast.parse(file.read_text())
    )
    for file in PACKAGE.rglob("*.py")
}
# From the bottom up. The parts of one layer do not import each other.
LAYERS = [
    ["util"],
    ["compat"],
    ["policy"],
    ["rules"],
    ["ir"],
    ["rewrite"],
    ["fp16"],
    ["passes"],
    ["attention", "fused_loss", "fp8"],
    ["pipeline"],
    ["frameworks.tags"],
    ["frameworks.interface"],
    ["call"],
    ["batchnorm", "optim"],
    ["api", "grad", "audit", "inference"],
    ["pickles"],
    ["frameworks.common"],
    ["frameworks.equinox", "frameworks.flax", "frameworks.haiku"],
]
HEIGHT = {part: height for height, layer in enumerate(LAYERS) for part in layer}
# The modules that may import each library, or one another.
ADAPTERS = {
    "equinox": r"frameworks\.equinox",
    "haiku": r"frameworks\.haiku|compat\.haiku_internals",
    "flax": r"frameworks\.flax.*|compat\.(linen|nnx)_internals",
    "flax.nnx": r"frameworks\.flax\.(nnx.*|bridges)|compat\.nnx_internals",
}
FRAMEWORKS = ["equinox", "flax", "haiku"]


def is_within(name, package):
    return f"{name}.".startswith(f"{package}.")


def part_of(module):
    return next((part for part in HEIGHT if is_within(module, f"mpjax._src.{part}")), None)


def is_adapter(module, library):
    return re.fullmatch(ADAPTERS[library], module.removeprefix("mpjax._src.")) is not None


def imports():
    """(module, dotted name that it imports), in functions and under `TYPE_CHECKING` too."""
    for module, tree in TREES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{module} has a relative import"
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((module, prefix + alias.name) for alias in node.names)


def own_imports():
    """(module, module of ours that it imports or takes a name from)."""
    for module, name in imports():
        if is_within(name, "mpjax"):
            yield module, name if name in TREES else name.rpartition(".")[0]


def test_there_is_no_import_cycle():
    graph = graphlib.TopologicalSorter()
    for module, imported in own_imports():
        graph.add(module, imported)
    graph.prepare()


def test_every_module_is_in_a_layer():
    outside = {module for module in TREES if part_of(module) is None}
    assert outside == {"mpjax", "mpjax._src", "mpjax._src.frameworks"}


def test_imports_go_down():
    pairs = ((a, b) for a, b in own_imports() if a != "mpjax" and part_of(a) != part_of(b))
    assert sorted({(a, b) for a, b in pairs if HEIGHT[part_of(b)] >= HEIGHT[part_of(a)]}) == []


def test_private_names_of_other_libraries_stay_in_compat():
    foreign = ((module, name) for module, name in imports() if not is_within(name, "mpjax"))
    assert [(a, b) for a, b in foreign if "._" in b and part_of(a) != "compat"] == []


@pytest.mark.parametrize("library", ADAPTERS)
def test_only_its_adapter_imports_a_framework(library):
    users = {module for module, name in imports() if is_within(name, library)}
    users |= {module for module, imported in own_imports() if is_adapter(imported, library)}
    assert users and [module for module in users if not is_adapter(module, library)] == []


def test_no_name_in_the_core_is_a_frameworks():
    words = {"flax", "linen", "nnx", "equinox", "eqx", "haiku", "hk"}
    for module, tree in TREES.items():
        for node in () if any(is_adapter(module, each) for each in ADAPTERS) else ast.walk(tree):
            names = [getattr(node, field, None) for field in ("id", "attr", "name", "arg")]
            is_word = isinstance(node, ast.Constant) and str(node.value).isidentifier()
            if is_word and part_of(module) != "frameworks.interface":  # which lists the libraries
                names.append(str(node.value))
            for name in filter(None, names):
                assert words.isdisjoint(re.split("[._]", name.lower())), (module, name)


def test_every_module_has_a_docstring():
    assert sorted(module for module, tree in TREES.items() if not ast.get_docstring(tree)) == []


def test_no_function_is_named_of():
    nodes = ((module, node) for module, tree in TREES.items() for node in ast.walk(tree))
    assert [a for a, node in nodes if isinstance(node, ast.FunctionDef) and node.name == "of"] == []


def test_nothing_else_is_exported():
    assert [name for name in dir(mpjax) if not name.startswith("_")] == mpjax.__all__


def run(code):
    environment = {**os.environ, "PYTHONPATH": str(PACKAGE.parent)}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)


def test_functions_work_where_no_framework_can_be_imported():
    run(f"""
import sys
sys.modules.update(dict.fromkeys({FRAMEWORKS}))
import jax, jax.numpy as jnp, optax, mpjax
w, x = jnp.ones((8, 8)), jnp.ones((4, 8))
loss = mpjax.autocast(lambda w, x: mpjax.full_precision(jnp.mean)(x @ w), "mixed_bfloat16")
state = mpjax.with_loss_scaling(optax.sgd(1)).init(w)
assert "bf16" in jax.jit(mpjax.grad(loss, state)).lower(w, x).as_text()
assert mpjax.audit(loss, w, x).half_share == 1
assert mpjax.for_inference(loss, w, x, policy="mixed_bfloat16")(x) == 8
""")


@pytest.mark.sampled(3)
@pytest.mark.parametrize("library", ["equinox", "flax.linen", "flax.nnx", "haiku"])
def test_an_adapter_is_imported_when_it_is_first_needed_and_jit_does_not_notice(library):
    run(f"""
import sys, jax, jax.numpy as jnp, mpjax
assert not sys.modules.keys() & {FRAMEWORKS}
import {library}
assert "mpjax._src.frameworks.{library}" not in sys.modules
traces, imported = [], sys.modules.keys() & {list(ADAPTERS)}  # Haiku imports Flax itself
@jax.jit
def step(x):
    traces.append(x)
    return mpjax.autocast(jnp.matmul, "mixed_bfloat16")(x, x)
step(step(jnp.ones((8, 8))))
assert len(traces) == 1 and "mpjax._src.frameworks.{library}" in sys.modules
assert sys.modules.keys() & {list(ADAPTERS)} == imported
""")
