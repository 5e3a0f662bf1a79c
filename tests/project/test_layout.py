"""The layers of docs/architecture.md."""

import ast
import collections
import os
import pathlib
import re
import subprocess
import sys

import pytest

import mpjax

PACKAGE = pathlib.Path(mpjax.__file__).parent
TREES = {file.relative_to(PACKAGE): ast.parse(file.read_text()) for file in PACKAGE.rglob("*.py")}
# Each library's own code, beside `_adapters/<library>.py` and `_compat/<library>_internals.py`.
FRAMEWORKS = {"equinox": {"_equinox"}, "flax": {"_flax", "_linen", "_nnx"}, "haiku": {"_haiku"}}
ADAPTERS = set().union(*FRAMEWORKS.values())
LAYERS = [
    {"_context", "_dtypes", "_objects", "_subclasses", "_text"},
    {"_trees"},
    {"_compat"},
    {"_policy"},
    {"_rules"},
    {"_engine", "_frameworks", "_scaling"},
    {"_boundary", "_callables", "_stand_in"},
    {"_audit", "_batchnorm", "_functions", "_gradients", "_inference", "_modules"},
    ADAPTERS - {"_flax"},
    {"_flax"},
    {"_adapters", "__init__"},
]
HEIGHT = {part: height for height, layer in enumerate(LAYERS) for part in layer}


def part_of(file):
    return file.parts[0].removesuffix(".py")


def library_of(file):
    """The framework that a file belongs to, or `None` for one of the core."""
    for library, parts in FRAMEWORKS.items():
        own = f"_adapters/{library}.py", f"_compat/{library}_internals.py"
        if part_of(file) in parts or file.as_posix() in own:
            return library
    return None


def imports():
    """(file, dotted name that it imports), at any depth of folders and of code."""
    for file, tree in TREES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{file} has a relative import"
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((file, prefix + alias.name) for alias in node.names)


def test_imports_go_down():
    for file, name in imports():
        if name.startswith("mpjax.") and (other := name.split(".")[1]) != part_of(file):
            lists_adapters = (part_of(file), name) == ("_frameworks", "mpjax._adapters")
            assert lists_adapters or HEIGHT[other] < HEIGHT[part_of(file)], (file, name)


def test_the_engines_folders_import_downwards():
    order = ["primitives", "jaxprs", "passes"]
    for file, name in imports():
        if part_of(file) == "_engine" and file.parts[1] in order:
            for above in order[order.index(file.parts[1]) + 1 :]:
                assert not name.startswith(f"mpjax._engine.{above}"), file


def test_private_names_stay_in_compat():
    for file, name in imports():
        assert "._src" not in name or part_of(file) == "_compat", (file, name)


def test_only_its_adapter_imports_a_framework():
    assert {file.stem for file in PACKAGE.glob("_adapters/[!_]*.py")} == FRAMEWORKS.keys()
    for file, name in imports():
        for library, parts in FRAMEWORKS.items():
            if not {library, f"{library}_internals", *parts}.isdisjoint(name.split(".")):
                assert library_of(file) == library, (file, name)


def test_no_name_in_the_core_is_a_frameworks():
    words = {"flax", "linen", "nnx", "equinox", "eqx", "haiku", "hk"}
    for file, tree in TREES.items():
        for node in ast.walk(tree) if library_of(file) is None else ():
            names = (getattr(node, field, None) for field in ("id", "attr", "name", "arg"))
            is_word = isinstance(node, ast.Constant) and str(node.value).isidentifier()
            for name in filter(None, (*names, str(node.value) if is_word else None)):
                assert words.isdisjoint(re.split("[._]", name.lower())), (file, name)


def test_no_two_classes_share_a_name():
    nodes = (node for tree in TREES.values() for node in tree.body)
    names = collections.Counter(x.name.lstrip("_") for x in nodes if isinstance(x, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_nothing_else_is_exported():
    assert [name for name in dir(mpjax) if not name.startswith("_")] == mpjax.__all__


def run(code):
    environment = {**os.environ, "PYTHONPATH": str(PACKAGE.parent)}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)


def test_functions_work_where_no_framework_can_be_imported():
    run(f"""
import sys
sys.modules.update(dict.fromkeys({list(FRAMEWORKS)}))
import jax, jax.numpy as jnp, optax, mpjax
w, x = jnp.ones((8, 8)), jnp.ones((4, 8))
loss = mpjax.autocast(lambda w, x: mpjax.full_precision(jnp.mean)(x @ w), "mixed_bfloat16")
state = mpjax.with_loss_scaling(optax.sgd(1)).init(w)
assert "bf16" in jax.jit(mpjax.grad(loss, state)).lower(w, x).as_text()
assert mpjax.audit(loss, w, x).half_share == 1
assert mpjax.for_inference(loss, w, x, policy="mixed_bfloat16")(x) == 8
""")


@pytest.mark.sampled(3)
@pytest.mark.parametrize("library", FRAMEWORKS)
def test_an_adapter_is_imported_when_it_is_first_needed_and_jit_does_not_notice(library):
    run(f"""
import sys, jax, jax.numpy as jnp, mpjax
assert not sys.modules.keys() & {list(FRAMEWORKS)}
import {library}
assert "mpjax._adapters.{library}" not in sys.modules
traces, imported = [], sys.modules.keys() & {list(FRAMEWORKS)}  # Haiku imports Flax itself
@jax.jit
def step(x):
    traces.append(x)
    return mpjax.autocast(jnp.matmul, "mixed_bfloat16")(x, x)
step(step(jnp.ones((8, 8))))
assert len(traces) == 1 and "mpjax._adapters.{library}" in sys.modules
assert sys.modules.keys() & {list(FRAMEWORKS)} == imported
""")
