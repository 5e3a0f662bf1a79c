"""Every stock layer and every function of `jax.nn`, under a half policy against fp32.

Each runs with all sizes different, all equal and under one `vmap`, and each of its options in one
layout. A third of those runs by default, and the rest are slow. `pytest -m exhaustive` runs every
case in every layout and policy.
"""

import inspect
import zlib

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import pytest
from flax import nnx
from support.helpers import HALF_POLICIES
from support.oracle.comparison import check
from support.stock import equinox_cases, function_cases, haiku_cases, hosts, linen_cases, nnx_cases
from support.stock.case import SIZES
from support.stock.hosts import Layout

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:flax")

FAMILIES = {
    "jax": (jax.nn, function_cases, hosts.function_host),
    "linen": (nn, linen_cases, hosts.linen_host),
    "nnx": (nnx, nnx_cases, hosts.nnx_host),
    "equinox": (eqx.nn, equinox_cases, hosts.equinox_host),
    "haiku": (hk, haiku_cases, hosts.haiku_host),
}
CASES = {
    f"{family}.{name}": (host, case)
    for family, (_, table, host) in FAMILIES.items()
    for name, case in table.CASES.items()
}
PLAIN = [Layout(sizes) for sizes in SIZES]


def mapped_layouts(name):
    return [
        Layout(sizes, side, axis)
        for sizes in SIZES
        for side in ("inside", "outside")
        for axis in range(len(CASES[name][1].axes) + 1)
    ]


def rotation():
    """Chosen by name, so that a new case moves no other."""
    for name in CASES:
        turn, mapped = zlib.crc32(name.encode()), mapped_layouts(name)
        if "-" in name:
            choices = mapped if turn // 64 % 3 else PLAIN
            layouts = [choices[turn % len(choices)]]
        else:
            layouts = [*PLAIN, mapped[turn % len(mapped)]]
        if name == "jax.softmax":  # the engine replaces it, axes and all
            layouts = PLAIN + mapped
        for n, layout in enumerate(layouts):
            yield name, layout, HALF_POLICIES[(turn // 256 + n) % len(HALF_POLICIES)]


def compare(name, layout, policy, **options):
    host, case = CASES[name]
    functions = hosts.functions_to_compare(host, case, layout, policy)
    return check(*functions, policy, also=case.also, **options)


@pytest.mark.parametrize("family", FAMILIES)
def test_everything_has_a_case_or_a_reason(family):
    package, table, _ = FAMILIES[family]
    public = {name: getattr(package, name) for name in dir(package) if not name.startswith("_")}
    if package is jax.nn:
        names = {name for name, value in public.items() if callable(value)}
    else:
        classes = {name: value for name, value in public.items() if inspect.isclass(value)}
        base = eqx.Module if package is eqx.nn else package.Module
        names = {name for name, cls in classes.items() if issubclass(cls, base)}
    assert names - table.CASES.keys() == table.WITHOUT_A_CASE.keys()


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("name", "layout", "policy"), list(rotation()), ids=str)
def test_case(name, layout, policy):
    compare(name, layout, policy)


@pytest.mark.parametrize("name", ["linen.Conv", "linen.BatchNorm", "nnx.MultiHeadAttention"])
def test_case_compiled(name):
    """The others are interpreted, to save the compiler's time."""
    compare(name, Layout("equal", "inside", 1), "mixed_bfloat16", compile=True)


@pytest.mark.exhaustive
@pytest.mark.parametrize("policy", HALF_POLICIES)
@pytest.mark.parametrize("name", CASES)
def test_case_in_every_layout(name, policy):
    for layout in PLAIN + mapped_layouts(name):
        print(layout)  # shown on failure
        compare(name, layout, policy, compile=layout == PLAIN[0])
    jax.clear_caches()
