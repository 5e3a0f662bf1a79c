"""What crosses the boundary of a call under a policy: results, writes and submodules."""

import collections
import dataclasses
import functools
import queue
import types

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support.helpers import assert_identical, dense, normal, operand_dtypes, relative_error

import mpjax

BF16, KEY = "mixed_bfloat16", jax.random.key(0)
X, W = normal(0, 8, 8), dense(1, 8, 8)


def as_linen(fn, policy):
    class Model(nn.Module):
        def __call__(self, *args):
            return fn(*args)

    return functools.partial(mpjax.with_policy(Model(), policy).apply, {})


def as_nnx(fn, policy):
    class Model(nnx.Module):
        def __call__(self, *args):
            return fn(*args)

    return mpjax.with_policy(Model(), policy)


def nested(fn, policy):
    return mpjax.autocast(as_linen(as_nnx(fn, policy), policy), policy)


@pytest.fixture(params=[mpjax.autocast, as_linen, as_nnx, nested])
def under(request):
    return request.param


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: object


class Plain:
    def __init__(self, value):
        self.value, self.itself = value, self

    def get(self):
        return self.value


class Slotted:
    __slots__ = ("__value", "unset")

    def __init__(self, value):
        self.__value = value

    def get(self):
        return self.__value


Pair = collections.namedtuple("Pair", "first second")
RESULTS = {
    "frozen dataclass": (Frozen, lambda r: r.value),
    "cyclic object": (Plain, lambda r: r.itself.value),
    "slots": (Slotted, Slotted.get),
    "nested": (
        lambda y: [Frozen({"a": Pair(1, Plain(y))})],
        lambda r: r[0].value["a"].second.value,
    ),
    "namespace": (lambda y: types.SimpleNamespace(y=y), lambda r: r.y),
    "deque": (lambda y: collections.deque([y]), lambda r: r[0]),
    "closure": (lambda y: lambda: y, lambda r: r()),
    "partial": (lambda y: functools.partial(jnp.add, y), lambda r: r(0)),
    "method": (lambda y: Plain(y).get, lambda r: r()),
    "pullback": (lambda y: jax.vjp(lambda z: z * y, X)[1], lambda r: r(jnp.ones_like(X))[0]),
    "indexer": (lambda y: y.at[:], lambda r: r.get()),
    "new module": (
        lambda y: nnx.Dict(p=nnx.Param(y)),
        lambda r: (r.p.set_value(r.p + 0), r.p[...])[1],
    ),
}


@pytest.mark.parametrize("kind", RESULTS)
def test_a_result_that_is_no_pytree(under, kind):
    pack, unpack = RESULTS[kind]
    fn = under(lambda w: pack(X @ w), BF16)
    assert 0 < relative_error(unpack(fn(W)), X @ W) < 0.01
    gradient = jax.jit(jax.grad(lambda w: jnp.sin(unpack(fn(w))).sum()))(W)
    assert relative_error(gradient, X.T @ jnp.cos(X @ W)) < 0.02


def test_the_arrays_in_such_a_result_are_outputs(under):
    given = Plain(X)
    made, same = under(lambda given: (Frozen([given.value @ W]), given), "c=bf16")(given)
    assert made.value[0].dtype == jnp.bfloat16
    assert same is given and given.value is X
    cyclic = under(lambda: Plain(X @ W), "c=bf16")()
    assert cyclic.itself is cyclic and cyclic.value.dtype == jnp.bfloat16


def test_an_iterator_over_traced_arrays_is_refused_by_name(under):
    log = []

    def fn(log):
        log.append(y := X @ W)
        return iter((y,))

    with pytest.raises(TypeError, match=r"This object cannot leave .*: tuple_iterator"):
        under(fn, BF16)(log)
    assert log == []


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Registered:
    k: object


@jax.tree_util.register_pytree_node_class
class OwnList:
    def __init__(self, layers):
        self.layers = list(layers)

    def tree_flatten(self):
        return tuple(self.layers), None

    @classmethod
    def tree_unflatten(cls, _, layers):
        return cls(layers)


def item(key, path=lambda holder: holder):
    return lambda h: path(h)[key], lambda h, value: path(h).__setitem__(key, value)


def attribute(name):
    return lambda h: getattr(h, name), lambda h, value: setattr(h, name, value)


ARGUMENTS = {
    "dict": (lambda k: {"k": k}, *item("k")),
    "list": (lambda k: [k], *item(0)),
    "nested": (lambda k: ({"layer": [1, k]},), *item(1, lambda h: h[0]["layer"])),
    "replaced": (lambda k: {"a": (k, 1)}, lambda h: h["a"][0], lambda h, v: h.update(a=(v, 1))),
    "ordered": (lambda k: collections.OrderedDict(k=k), *item("k")),
    "with a Variable": (lambda k: {"k": k, "v": nnx.Variable(X)}, *item("k")),
    "registered": (Registered, *attribute("k")),
    "own list": (lambda k: OwnList([k]), *item(0, lambda h: h.layers)),
    "plain": (Plain, *attribute("value")),
}


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize("kind", ARGUMENTS)
def test_a_write_to_an_argument_reaches_the_caller(under, kind, dtype):
    make, read, write = ARGUMENTS[kind]

    def fn(w, cache):
        write(cache, read(cache).at[0].set((X[0] @ w).astype(read(cache).dtype)))

    def run(fn, w):
        cache = make(jnp.zeros((2, 8), dtype))
        fn(w, cache)
        return read(cache)

    for actual in (run(under(fn, BF16), W), jax.jit(functools.partial(run, under(fn, BF16)))(W)):
        assert actual.dtype == dtype and relative_error(actual, run(fn, W)) < 0.01


def test_containers_may_grow_shrink_and_alias(under):
    def fn(first, second, rows):
        first["y"] = second.pop("x") @ W
        first["moved"] = rows.pop(0)
        rows += [second["y"], "text"]

    half = X.astype(jnp.bfloat16)
    table, rows = {"x": half, "kept": half}, [half, 1]
    under(fn, BF16)(table, table, rows)
    assert list(table) == ["kept", "y", "moved"]
    assert table["kept"] is half and table["moved"] is half
    assert rows[1] is table["y"] and rows[::2] == [1, "text"]
    assert relative_error(table["y"], X @ W) < 0.01


def test_what_a_callback_or_a_closure_keeps_is_no_tracer(under):
    kept = []
    under(lambda hook: hook(X @ W), BF16)(kept.append)
    under(lambda hook: hook(X @ W), BF16)(lambda y: kept.append(y))
    mpjax.autocast(lambda: kept.append(X @ W), BF16)()
    assert relative_error(kept, [X @ W] * 3) < 0.01


def test_an_error_or_an_audit_leaves_the_arguments_as_they_were(under):
    def fn(table, holder, fails):
        table["y"], holder.value = table.pop("x") @ W, 0
        assert not fails

    table, holder = {"x": X, "z": 1}, Plain(X)
    with pytest.raises(AssertionError):
        under(fn, BF16)(table, holder, True)
    assert mpjax.audit(under(fn, BF16), table, holder, False).half_share == 1
    assert list(table) == ["x", "z"] and table["x"] is X and holder.value is X


def test_other_ways_of_writing(under):
    def fn(ordered, cache, results, itself):
        ordered.move_to_end("a")
        cache.k = jnp.concatenate([cache.k, X @ W])
        results.put(X @ W)

    half, results, itself = X.astype(jnp.bfloat16), queue.Queue(), []
    ordered, cache = collections.OrderedDict(a=half, b=half), types.SimpleNamespace(k=half)
    itself.append(itself)
    under(fn, BF16)(ordered, cache, results, itself)
    assert list(ordered) == ["b", "a"] and cache.k.dtype == jnp.bfloat16
    assert relative_error([cache.k[8:], results.get_nowait()], [X @ W] * 2) < 0.01


@jax.tree_util.register_pytree_node_class
class Sorting(dict):
    def tree_flatten(self):
        return [self[key] for key in sorted(self)], tuple(sorted(self))

    @classmethod
    def tree_unflatten(cls, keys, values):
        return cls(zip(keys, values, strict=True))


HALF, EXACT = X.astype(jnp.bfloat16), jnp.array([1001.0])  # which bf16 cannot hold
DEFAULTING = functools.partial(collections.defaultdict, list)


@pytest.mark.parametrize("array", [HALF, np.asarray(X)], ids=["half", "NumPy"])
@pytest.mark.parametrize("kind", [DEFAULTING, nn.FrozenDict, nnx.State, Sorting])
def test_a_mapping_keeps_its_order_and_type(kind, array):
    given = kind({"b": array, "a": kind({"d": array, "c": array})})

    def layout(mapping):
        return type(mapping), list(mapping), type(mapping["a"]), list(mapping["a"])

    def fn(mapping):
        assert layout(mapping) == layout(given) and isinstance(mapping["b"], jax.Array)
        return mapping

    result = mpjax.autocast(fn, "c=f16")(given)
    assert layout(result) == layout(given) and result["b"].dtype == jnp.float16


def test_a_written_defaultdict_keeps_its_order_whatever_its_keys(under):
    def fn(table):
        table["log"].append(list(table))
        table[2] += 1

    table = DEFAULTING({"z": HALF, 2: HALF})
    under(fn, BF16)(table)
    assert table["log"] == [list(table)] == [["z", 2, "log"]] and table[2].dtype == jnp.bfloat16


def test_a_dict_in_a_variable_keeps_its_order():
    class Model(nnx.Module):
        def __init__(self):
            self.weights = nnx.Param({"b": HALF, "a": HALF})
            self.cache = nnx.Cache({"b": HALF, "a": EXACT})

        def __call__(self):
            self.cache.set_raw_value({"b": X @ W, "a": EXACT + 2})
            return list(self.weights.get_raw_value())

    model = mpjax.with_policy(Model(), BF16)
    assert model() == list(cache := model.cache.get_raw_value()) == ["b", "a"]
    assert (cache["b"].dtype, cache["a"].item()) == (jnp.bfloat16, 1003)


def swap(first, a, second, b):
    first[a], second[b] = second[b], first[a]


MOVES = {
    "pop": (lambda: [HALF, EXACT], lambda h: h.pop(0)),
    "insert": (lambda: [HALF], lambda h: h.insert(0, EXACT + 2)),
    "queue": (lambda: [EXACT, HALF], lambda h: h.append(h.pop(0) + 2)),
    "nested": (lambda: [{"k": HALF}, {"k": EXACT}], list.reverse),
    "tuple": (lambda: {"t": (HALF, EXACT)}, lambda h: h.update(t=h["t"][::-1])),
    "deque": (lambda: collections.deque([HALF, EXACT]), collections.deque.rotate),
    "keys": (lambda: {"a": HALF, "b": EXACT}, lambda h: swap(h, "a", h, "b")),
    "between": (lambda: ([HALF], [EXACT]), lambda h: swap(h[0], 0, h[1], 0)),
    "to an empty list": (lambda: ([HALF], []), lambda h: h[1].append(h[0].pop())),
    "with an object": (
        lambda: ([HALF], Plain(EXACT)),
        lambda h: swap(h[0], 0, vars(h[1]), "value"),
    ),
    "in an object": (lambda: Plain([HALF, EXACT]), lambda h: h.value.reverse()),
    "from a global": (lambda: [HALF], lambda h: h.__setitem__(0, EXACT)),
    "in a Variable": (
        lambda: nnx.Cache([HALF, EXACT]),
        lambda h: h.set_value(h.get_value()[::-1]),
    ),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("move", MOVES)
def test_a_value_that_only_moves_is_not_cast(under, move):
    def after(fn):
        fn(held := make())
        items = list(held) if move == "deque" else [held]
        return [getattr(x, "value", x) for x in jax.tree.leaves(items)]

    make, fn = MOVES[move]
    assert_identical(after(under(fn, BF16)), after(fn))


@pytest.mark.parametrize("policy", [BF16, "float32"])
def test_nor_is_one_that_moves_between_an_argument_and_a_closure(policy):
    def run(half, exact):
        items, others = [half], [exact]
        mpjax.autocast(lambda items: swap(items, 0, others, 0), policy)(items)
        return items + others

    for each in (run, mpjax.autocast(lambda a, b: run(a + 0, b + 0), "p=keep,c=f16")):
        assert_identical(each(HALF, EXACT), [EXACT, HALF])


@pytest.mark.parametrize("length", [3, 5000])
@pytest.mark.parametrize("kind", [list, dict.fromkeys])
def test_a_container_of_any_length_is_put_back(kind, length):
    def fn(history, holder, fails):
        history[0] = holder.value[1] = X @ W
        history.pop(2)
        assert not fails
        return history[0]

    history, holder = kind(range(length)), Plain(kind(range(length)))
    with pytest.raises(AssertionError):
        mpjax.autocast(fn, BF16)(history, holder, True)
    assert history == holder.value == kind(range(length))
    mpjax.audit(
        mpjax.autocast(lambda x, *rest: fn(*rest), BF16),
        jax.eval_shape(lambda: X),
        history,
        holder,
        False,
    )
    assert history == holder.value == kind(range(length))
    mpjax.autocast(fn, BF16)(history, holder, False)
    assert len(history) == length - 1 and relative_error(holder.value[1], X @ W) < 0.01


def test_a_layer_may_write_anywhere_in_its_linen_model():
    class Child(nn.Module):
        def __call__(self, x):
            self.parent.sow("notes", "by_child", x @ W)
            self.parent.get_variable("notes", "list").append(x @ W)
            self.parent.other.put_variable("cache", "k", x @ W)

    class Parent(nn.Module):
        child: nn.Module
        other: nn.Module

        def __call__(self, x):
            self.put_variable("notes", "list", [])
            self.other.put_variable("cache", "k", x)
            self.child(x)

    def run(child):
        return Parent(child, nn.Dense(1)).apply({}, X, mutable=True)[1]

    assert 0 < relative_error(run(mpjax.with_policy(Child(), BF16)), run(Child())) < 0.01


def test_an_interceptor_around_the_call_keeps_no_tracer():
    model, seen = mpjax.with_policy(nn.Sequential([nn.Dense(8)]), BF16), []
    variables = model.init(KEY, X)

    def record(method, args, kwargs, _):
        seen.append(method(*args, **kwargs))
        return seen[-1]

    with nn.intercept_methods(record):
        y = model.apply(variables, X)
    assert_identical(seen[-2:], [y, y])


def test_an_nnx_modules_containers_stay_its_own():
    class Model(nnx.Module):
        def __init__(self):
            self.log, self.config = [], Plain(X.astype(jnp.bfloat16))
            self.tokenizer = Plain(dict.fromkeys(range(2000), "word"))

        def __call__(self):
            self.log.append("called")
            return self.log, self.config

    model = mpjax.with_policy(Model(), BF16)
    log = model.log
    returned, config = model()
    assert returned is log is model.log and log == ["called"]
    assert config is model.config and config.value.dtype == jnp.bfloat16
    assert len(model.tokenizer.value) == 2000


def test_a_linen_module_may_change_an_nnx_argument():
    counter = nnx.Dict(total=nnx.Variable(jnp.zeros((8, 8))))
    as_linen(lambda counter: counter.total.set_value(X @ W), BF16)(counter)
    assert relative_error(counter.total[...], X @ W) < 0.01


def test_an_nnx_method_returns_the_callers_own_submodules():
    class Model(nnx.Module):
        def __init__(self):
            self.head = nnx.Linear(8, 8, rngs=nnx.Rngs(0))

        def parts(self):
            return Frozen(self.head), self.head.__call__

    model = mpjax.with_policy(Model(), "mixed_float16", rules={"head": BF16})
    held, method = model.parts()
    assert held.value is model.head is method.__self__
    assert operand_dtypes(lambda x: method(x), X) == ["bf16"]


class Encoder(nn.Module):
    table: nn.Embed

    def setup(self):
        self.dense = nn.Dense(8)

    def __call__(self, ids):
        return self.dense(self.table(ids))


class Body(nn.Module):
    def setup(self):
        self.shared = nn.Embed(10, 8)
        self.encoder = Encoder(self.shared)


class Translator(nn.Module):
    """Hands out its parts, as the `generate` of transformers expects."""

    def setup(self):
        self.body, self.head = Body(), nn.Dense(8)

    def get_encoder(self):
        return self.body.encoder

    def get_head(self, pack=lambda head: head):
        return pack(self.head)

    def __call__(self, ids):
        return self.head(self.body.encoder(ids))


IDS = jnp.arange(3)
PARTS = {
    "head": lambda m: m.get_head()(X),
    "in a dict": lambda m: m.get_head(lambda head: {"a": [head]})["a"][0](X),
    "in an object": lambda m: m.get_head(Frozen).value(X),
    "in a closure": lambda m: m.get_head(lambda head: lambda x: head(x))(X),
    "applied": lambda m: m.get_head().apply({"params": {"kernel": W, "bias": X[0]}}, X),
    "encoder": lambda m: m.get_encoder()(IDS),
    "twice": lambda m: [m.get_encoder(), m.get_encoder().dense][1](X),
    "shared": lambda m: m.get_encoder().table.attend(X),
}


@pytest.mark.parametrize("part", PARTS)
def test_a_returned_submodule_keeps_its_policy_and_its_rule(part):
    variables, method = Translator().init(KEY, IDS), PARTS[part]
    expected = Translator().apply(variables, method=method)
    ruled = dict.fromkeys(["head", "body/encoder/dense", "body/shared"], "mixed_float16")
    for rules, dtype in [(None, "bf16"), (ruled, "f16")]:
        model = mpjax.with_policy(Translator(), BF16, rules=rules)
        apply = functools.partial(model.apply, method=method)
        assert operand_dtypes(apply, variables) == [dtype]
        assert operand_dtypes(mpjax.autocast(apply, BF16), variables) == [dtype]
        assert relative_error(apply(variables), expected) < 0.02
        assert relative_error(method(model.bind(variables)), expected) < 0.02
    assert_identical(model.init(KEY, method=method), Translator().init(KEY, method=method))
