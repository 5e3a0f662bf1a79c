"""What a call does must not depend on earlier ones, nor leave anything behind."""

import collections
import functools
import gc
import itertools

import flax.linen as nn
import jax
import pytest
from flax import nnx
from support.helpers import normal, operand_dtypes

import mpjax
from mpjax._src.frameworks.flax import nnx_state

BF16, KEY, X = "mixed_bfloat16", jax.random.key(0), normal(0, 8, 8)


class Part(nn.Module):
    inner: str

    @nn.compact
    def __call__(self, x):
        return nn.Dropout(0.5, deterministic=True, name=self.inner)(x)


class Whole(nn.Module):
    part: type
    inner: str
    calls: bool = True

    @nn.compact
    def __call__(self, x):
        part = self.part(self.inner, name="aux")
        return nn.silu(nn.Dense(8)(part(nn.silu(x)) if self.calls else x))


JITTED = nn.jit(Part)


@pytest.mark.parametrize("part", [Part, JITTED])
def test_checking_rules_does_not_depend_on_earlier_models(part):
    def init(model):
        mpjax.with_policy(model, BF16, rules={"*/drop": "float32"}).init(KEY, X)

    for _ in range(2):  # the second round finds the part in the cache of `nn.jit`
        init(Whole(part, "drop"))
        for other in (Whole(part, "other"), Whole(part, "other", False), Whole(nn.Dense, 2, False)):
            with pytest.raises(ValueError, match="matches no module"):
                init(other)


class Agent(nnx.Module):
    def __init__(self):
        self.layer, self.peers = nnx.Linear(8, 8, rngs=nnx.Rngs(0)), nnx.List()


def all_peers(count):
    agents = [Agent() for _ in range(count)]
    for agent in agents:
        agent.peers.extend(peer for peer in agents if peer is not agent)
    return agents[0]


def diamonds(count):
    agents = [Agent() for _ in range(count)]
    for agent, following in itertools.pairwise(agents):
        agent.peers.extend([following, following])
    return agents[0]


@pytest.mark.parametrize("rules", [None, {"*/layer": "float32"}])
@pytest.mark.parametrize("graph", [all_peers, diamonds])
def test_wrapping_visits_each_module_a_few_times(graph, rules, monkeypatch):
    visits, children = collections.Counter(), nnx_state.children

    def counted(node):
        visits[id(node)] += 1
        assert visits[id(node)] <= 4
        return children(node)

    monkeypatch.setattr(nnx_state, "children", counted)
    mpjax.with_policy(graph(20), BF16, rules=rules)
    assert len(visits) == 3 * 20


def test_a_rule_still_finds_a_shared_module_by_any_of_its_paths():
    model = mpjax.with_policy(diamonds(5), BF16, rules={"peers/1/peers/0/peers/1/layer": "float32"})
    third = model.peers[0].peers[0].peers[0]
    assert operand_dtypes(lambda x: third.layer(model.layer(x)), X) == ["bf16", "f32"]


def linen_call(part, rules=None):
    model = mpjax.with_policy(Whole(part, "drop"), BF16, rules=rules)
    return functools.partial(model.apply, model.init(KEY, X), X)


def gradient_call():
    call = linen_call(Part)
    return lambda: jax.grad(lambda *args: call.func(*args).sum())(*call.args)


def nnx_call():
    model = mpjax.with_policy(nnx.Sequential(nnx.silu, Agent().layer), BF16)
    return lambda: model(X)


CALLS = {
    "Linen": lambda: linen_call(Part),
    "with rules": lambda: linen_call(JITTED, {"aux/drop": "float32"}),
    "gradient": gradient_call,
    "NNX": nnx_call,
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.slow
def test_eager_calls_retain_nothing(name):
    def ours_after(calls):
        for _ in range(calls):
            call()
        gc.collect()
        types = map(type, gc.get_objects())
        return collections.Counter(cls for cls in types if str(cls.__module__).startswith("mpjax"))

    call = CALLS[name]()
    before = ours_after(3)
    assert dict(ours_after(5) - before) == {}
