"""The names of JAX's that we match as strings. If one went away, its match would just be false."""

import ast
import contextlib
import functools
import gc
import importlib
import pathlib
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax._src import config
from jax.experimental import checkify, jet, pallas
from jax.extend.core import Primitive, jaxpr_as_fun

import mpjax
from mpjax._src.audit import interpreter, reference
from mpjax._src.compat import jax_internals, jax_rules
from mpjax._src.inference import expressions, folding
from mpjax._src.ir import axes, calls, kinds, normal_form, view
from mpjax._src.ir import constants as ir_constants
from mpjax._src.ir import equations as ir_dots
from mpjax._src.ir.kinds import Kind
from mpjax._src.rewrite import eager

X = np.ones((4, 4), np.float32)
IS_OLDEST, IS_NEWEST = (jax.__version_info__[:2] == each for each in [(0, 10), (0, 12)])
ONLY_OLDEST = {"call", "closed_call", "core_map", "fusible", "jaxpr_call"}
ONLY_NEWEST = {"cospi", "log2", "one_minus_square", "program_order", "sinpi"}
ONLY_NEWEST |= {"custom_jvp3", "reduction_order", "ft_in"}
ABSENT = ONLY_NEWEST if IS_OLDEST else ONLY_OLDEST if IS_NEWEST else ONLY_OLDEST | ONLY_NEWEST


def equations_in(jaxpr):
    for eqn in jax_internals.body_of(jaxpr).eqns:
        yield eqn
        for body in calls.bodies(eqn):
            yield from equations_in(body.jaxpr)


def traced(fn, *args):
    return list(equations_in(jax.make_jaxpr(fn)(*args or [X])))


def first(name, fn, *args):
    return next(eqn for eqn in traced(fn, *args) if eqn.primitive.name == name)


def primitive_names():
    public = "compute_on custom_partitioning fused pallas.fuser scheduling_groups xla_metadata"
    private = "cudnn.fusion pallas.mpmd program_order"
    for package, modules in [("jax.experimental", public), ("jax._src", private)]:
        for module in modules.split():
            with contextlib.suppress(ImportError):  # not in every JAX
                importlib.import_module(f"{package}.{module}")
    return {each.name for each in gc.get_objects() if issubclass(type(each), Primitive)}


def names_in_comparisons():
    """The strings that the package compares with `.primitive.name`, or gives to a pattern."""
    for file in pathlib.Path(mpjax.__file__).parent.rglob("*.py"):
        for scope in ast.parse(file.read_text()).body:
            aliases = {
                name.id
                for node in ast.walk(scope)
                if isinstance(node, ast.Assign) and "primitive.name" in ast.unparse(node.value)
                for name in ast.walk(node.targets[0])
                if isinstance(name, ast.Name) and name.id == "name"
            }
            for node in ast.walk(scope):
                if isinstance(node, ast.Compare) and is_name(node.left, aliases):
                    yield from strings(*node.comparators)
                elif isinstance(node, ast.Match) and is_name(node.subject, aliases):
                    yield from strings(*(case.pattern for case in node.cases))
                elif isinstance(node, ast.Call) and ast.unparse(node.func) == "Op":
                    yield from strings(node.args[0])


def is_name(node, aliases):
    return (text := ast.unparse(node)) in aliases or text.endswith("primitive.name")


def strings(*trees):
    constants = (n for tree in trees for n in ast.walk(tree) if isinstance(n, ast.Constant))
    return [node.value for node in constants if isinstance(node.value, str)]


def test_the_primitives_that_we_name_exist():
    compared = set(names_in_comparisons())
    assert {"cond", "custom_jvp_call", "exp", "run_state", "tile"} < compared
    tables = [
        kinds.KINDS.keys() - {"RematTraced"},
        axes.IDENTITIES,
        eager._CONTROL_FLOW,
        folding._STEPS,
        interpreter._CHOICES | interpreter._PRINTS,
        expressions._ELEMENTWISE | expressions._NEVER_CONSTANT | expressions._VIEWS,
        ir_constants._ARITHMETIC,
        kinds.COMMUTATIVE,
        reference._READ_BITS,
        view._SCALAR_ARITHMETIC,
    ]
    assert compared.union(*tables) - primitive_names() <= ABSENT


def test_random_numbers_are_not_inlined():
    assert not normal_form.is_plain(first("jit", jax.random.normal, jax.random.key(0)))


def with_vjp(**options):
    fn = jax.custom_vjp(jnp.sin)
    fn.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (g * jnp.cos(x),), **options)
    return fn


def with_jvp(fn=jnp.sin):
    fn = jax.custom_jvp(fn)
    fn.defjvps(lambda g, *_: g)
    return fn


def linear_call(x):
    return jax.custom_derivatives.linear_call(lambda _, x: x, lambda _, g: g, (), x)


def scan(x):
    return lax.scan(lambda carry, row: ((carry[0] + x[0], carry[1] + row), row), (x, x), x)


@pytest.mark.parametrize(
    ("fn", "names"),
    [
        (with_jvp(), {"jvp_jaxpr_fun"}),
        (with_vjp(), {"fwd_jaxpr_thunk", "bwd", "out_trees"}),
        (lambda x: jax.vjp(with_vjp(optimize_remat=True), x)[0], {"fun_jaxpr_thunk"}),
        (linear_call, {"transpose_thunk"}),
        (jax.custom_batching.sequential_vmap(jnp.sin), {"rule"}),
    ],
)
def test_parameters_that_hold_rules(fn, names):
    ours = {*jax_internals.DERIVATIVE_RULES, *jax_internals.PYTHON_RULES}
    assert ours.intersection(name for eqn in traced(fn) for name in eqn.params) == names


def on_platforms(x):
    return lax.platform_dependent(x, cpu=jnp.sin, default=jnp.cos)


OPTIONAL_PARAMETERS = {
    "axis": ("top_k", lambda x: lax.top_k(x, 1)),
    "branches_platforms": ("cond", on_platforms),
    "broadcast_dimensions": ("broadcast_in_dim", lambda x: x[None]),
    "cond_jaxpr": ("while", lambda x: lax.while_loop(jnp.any, jnp.sin, x)),
    "dimension_numbers": ("dot_general", lambda x: x @ x),
    "dimensions": ("reshape", jnp.ravel),
    "fill_value": ("gather", lambda x: jnp.take(x, np.arange(2), 0)),
    "ft_in": ("scan", scan),
    "in_layouts": ("jit", jax.jit(jnp.sin)),
    "in_shardings": ("jit", jax.jit(jnp.sin)),
    "length": ("scan", scan),
    "new_dtype": ("convert_element_type", jnp.int32),
    "out_dtype": ("mul", lambda x: x * x),
    "out_layouts": ("jit", jax.jit(jnp.sin)),
    "out_shardings": ("jit", jax.jit(jnp.sin)),
    "preferred_element_type": ("dot_general", lambda x: x @ x),
    "reduction_dimension": ("approx_top_k", lambda x: lax.approx_max_k(x, 1)),
    "reduction_order": ("reduce_sum", lambda x: jnp.sum(x, 0, reduction_order="linear")),
}


@pytest.mark.parametrize("name", sorted(OPTIONAL_PARAMETERS.keys() - ABSENT))
def test_parameters_that_we_read_with_a_default(name):
    assert name in first(*OPTIONAL_PARAMETERS[name]).params


def test_the_operands_of_a_scan():
    assert jax_internals.scan_operand_counts(first("scan", scan)) == (1, 2)


def test_the_axes_of_a_ragged_dot():
    eqn = first("ragged_dot_general", lambda x: lax.ragged_dot(x, x[None], np.int32([4])))
    assert ir_dots.contraction_length(eqn) == 4


def test_the_grid_of_a_kernel():
    def kernel(x, out):
        out[...] = x[...] @ x[...]

    jaxpr = jax.make_jaxpr(pallas.pallas_call(kernel, jax.typeof(X), grid=(3,), interpret=True))(X)
    (eqn,) = (eqn for eqn in equations_in(jaxpr) if eqn.primitive.name == "pallas_call")
    assert [runs for _, runs in calls.matmuls_out_of_reach(eqn)] == [3]


@pytest.mark.parametrize(
    ("flag", "fn", "name"),
    [
        ("scan3", scan, "scan"),
        ("custom_jvp3", with_jvp(), "custom_jvp_call"),
        ("custom_vjp3", with_vjp(), "custom_vjp_call"),
    ],
)
def test_opaque_forms_are_switched_off(flag, fn, name):
    if flag in ABSENT:
        pytest.skip("it is not in this JAX")
    with getattr(config, flag)(True), jax_internals.transparent_higher_order_primitives():
        assert not getattr(config, flag).value
        assert first(name, lambda x: fn(x))


def test_the_new_checkpoint_is_entered():
    with config.remat3(True):
        eqn, inner = traced(jax.checkpoint(lambda x: lax.sin(x)))
    assert kinds.name_of(eqn) == "RematTraced"
    assert kinds.is_a(eqn, Kind.REMAT)
    assert inner.primitive is lax.sin_p


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (jax.vmap, (0, False)),
        (jax.grad, (1, False)),
        (jax.jacfwd, (1, False)),
        (lambda fn: lambda x: jax.linearize(fn, x), (1, False)),
        (jax.hessian, (2, False)),
        (lambda fn: jax.grad(lambda x: jax.vmap(jax.grad(fn))(x).sum()), (2, False)),
        (lambda fn: jax.grad(jax.jit(fn)), (0, False)),
        (lambda fn: lambda x: jet.jet(jax.vmap(fn), (x,), ((x,),)), (0, True)),
    ],
)
def test_running_transformations_are_seen(transform, expected):
    seen = []

    def fn(x):
        seen.append((jax_internals.derivative_order(), jax_internals.is_under_jet()))
        return x.sum()

    transform(fn)(jnp.ones(2))
    assert seen == [expected]


def test_a_backward_pass_is_seen():
    dots = [e for e in traced(jax.grad(lambda x: (x @ X).sum())) if kinds.is_a(e, Kind.MATMUL)]
    assert list(map(jax_internals.is_in_a_backward_pass, dots)) == [False, True]


@pytest.mark.skipif(jax.device_count() < 2, reason="it needs two devices")
def test_meshes_are_seen():
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
    mapped = jax.shard_map(lax.sin, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
    eqn = first("sin", mapped)
    assert jax_internals.has_typed_sharding(eqn.outvars[0].aval)
    with jax_internals.as_when_traced(eqn):
        assert config._check_vma.value

    seen, primitive = [], Primitive("probe")
    primitive.def_abstract_eval(lambda x: x)
    jax_rules.lower_partitioned(primitive, lambda devices, x: seen.append(devices) or [x], None)
    jax.jit(primitive.bind).lower(jax.device_put(X, jax.NamedSharding(mesh, jax.P("x"))))
    assert (seen[0].size, seen[0].mesh.axis_names) == (2, ("x",))


FUNCTIONS = {
    "relu": jax.nn.relu,
    "relu6": jax.nn.relu6,
    "_softmax": jax.nn.softmax,
    "logaddexp": jax.nn.softplus,
}


def gradient(fn):
    return jax.value_and_grad(lambda x: jnp.square(fn(x)).sum())


AROUND = {
    "plain": lambda fn: fn,
    "jit": jax.jit,
    "vmap": lambda fn: jax.vmap(fn, 1),
    "vmap-jit": lambda fn: jax.vmap(jax.jit(fn)),
    "checkpoint": jax.checkpoint,
    "evaluated": lambda fn: jaxpr_as_fun(jax.make_jaxpr(fn)(X)),
    "grad": gradient,
    "grad-checkpoint": lambda fn: gradient(jax.checkpoint(fn)),
    "grad-scan": lambda fn: gradient(lambda x: lax.map(fn, x)),
    "policy": lambda fn: jax.vmap(mpjax.autocast(fn, "mixed_bfloat16,passes=minimal")),
}


def recognised(fn, name):
    found = [eqn for eqn in traced(fn) if eqn.primitive.name == "custom_jvp_call"]
    return [jax_internals.is_jax_function(eqn, name) for eqn in found]


@pytest.mark.parametrize("around", AROUND.values(), ids=AROUND)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_jaxs_functions_are_recognised(name, around):
    with jax.softmax_custom_jvp(True):
        found = recognised(around(lambda x: FUNCTIONS[name](x)), name)
    assert all(found)
    assert found or (around is AROUND["grad-scan"] and not IS_NEWEST)  # which inlines the call


def relu(x):
    return jnp.maximum(x, 0)


def around_jaxs_rule():
    fn, rule = jax.custom_jvp(relu), jax.nn.relu.jvp
    fn.defjvp(functools.wraps(rule)(lambda *args: jax.tree.map(jnp.negative, rule(*args))))
    return fn


def with_jaxs_rule():
    fn = jax.custom_jvp(jnp.sin)
    fn.defjvp(jax.nn.relu.jvp)
    return fn


LOOK_ALIKES = {
    "same name": with_jvp(relu),
    "rule around JAX's function": with_jvp(jax.nn.relu),
    "rule for JAX's body": with_jvp(jax.nn.relu.fun),
    "rule around JAX's rule": around_jaxs_rule(),
    "JAX's rule for another body": with_jaxs_rule(),
    "another of JAX's": jax.nn.relu6,
}


@pytest.mark.parametrize("around", ["plain", "vmap-jit", "evaluated", "policy"])
@pytest.mark.parametrize("fn", LOOK_ALIKES.values(), ids=LOOK_ALIKES)
def test_look_alikes_are_not(fn, around):
    assert not recognised(AROUND[around](fn), "relu")[0]


def test_a_call_that_checkify_has_changed_is_not():
    assert recognised(checkify.checkify(jax.nn.softplus, checkify.float_checks), "logaddexp") == [
        False
    ]


@pytest.mark.slow
@pytest.mark.parametrize("order", ["{change}; import mpjax", "import mpjax; {change}"])
def test_a_replaced_rule_of_relu_is_kept(order):
    change = "jax.nn.relu.defjvps(lambda g, *_: 3 * g)"
    fn = "mpjax.autocast(lambda x: jax.nn.relu(x @ x).sum(), 'mixed_bfloat16')"
    check = f"assert (jax.grad({fn})(jax.numpy.ones((8, 8))) == 3 * 16).all()"
    code = f"import jax; {order.format(change=change)}; {check}"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_jaxs_helpers_are_told_from_the_users():
    found = [first("jit", fn).params["jaxpr"] for fn in (jax.nn.silu, jax.jit(relu))]
    assert list(map(jax_internals.is_from_jax, found)) == [True, False]
