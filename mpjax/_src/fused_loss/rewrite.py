"""The pass that runs an output layer and its loss in chunks of tokens.

logits = dot_general h w
losses = sub (logsumexp logits) (gather logits y)   ->   losses = in_chunks[...] h w y
loss   = reduce_sum losses                               loss   = reduce_sum losses

A train step takes three matmuls of the logits' size, as it does without the option, if each chunk
can compute its gradients while it has its logits. For that, the first result with a derivative must
be a scalar that is affine in the tokens' results, as a masked mean is, with no cast to half on the
way, and `_may_keep_gradients` must allow it. Otherwise the backward pass computes the logits again,
which makes four. A frozen head takes one fewer. Differentiating a second result as well, such as a
z-loss that is returned separately, takes six.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Var

from mpjax._src.compat import jax_internals
from mpjax._src.fused_loss import chunks, following, matching
from mpjax._src.fused_loss.chunks import ChunkOperand, Layer, OutputLayers, Result
from mpjax._src.fused_loss.matching import ChunkedPart, Head, Input, Total
from mpjax._src.fused_loss.tokens import chunk_dtype
from mpjax._src.ir import calls, equations, rounding
from mpjax._src.ir.define import to
from mpjax._src.ir.evaluation import Environment
from mpjax._src.ir.graph import Graph, Role
from mpjax._src.rewrite.editor import Declined, Editor, Note, Replacement
from mpjax._src.util.dtypes import FLOAT32, HALF

MIN_LOGITS = 2**24
FEW_LOGITS = "it has fewer than 2^24 logits"


def run(graph: Graph, edit: Editor) -> None:
    asked = (eqn for eqn in graph.eqns if graph.region(eqn).fused_loss_policy)
    eqns = [eqn for eqn in asked if matching.is_output_layer(graph, eqn)]
    choices: list[list[Head]] = []
    for eqn in eqns:
        if reason := _obstacle(graph, eqn):
            edit.note(eqn, reason)
        elif heads := [head for head in _heads(graph, eqn) if head.token_count > 1]:
            choices.append(heads)
    # Output layers on the same tokens may feed one loss, as a teacher's and a student's do.
    firsts = sorted((heads[0] for heads in choices), key=lambda head: head.token_count)
    groups = (list(each) for _, each in itertools.groupby(firsts, lambda head: head.token_count))
    together = [group for group in groups if len(group) > 1]
    weights = {head.eqn: id(graph.source(head.eqn.invars[1 - head.side])) for head in firsts}
    tied = {eqn for eqn, each in weights.items() if [*weights.values()].count(each) > 1}
    rebuilt: list[JaxprEqn] = []
    fused: set[JaxprEqn] = set()
    reasons: dict[JaxprEqn, str] = {}
    for heads in (*together, *([head] for each in choices for head in each)):
        if any(head.eqn in fused for head in heads):
            continue
        try:
            if reason := next(filter(None, (_no_gain(graph, head) for head in heads)), None):
                raise Declined(reason)
            with edit.rewriter.resume():
                plan = ChunkedPart(graph, heads)
            graph = graph.with_eqns(
                _rewritten(graph, edit, plan, any(head.eqn in tied for head in heads))
            )
        except Declined as why:
            for head in heads:
                reasons.setdefault(head.eqn, str(why))
        else:
            rebuilt += plan.absorbed
            fused.update(head.eqn for head in heads)
    for head, *_ in choices:
        edit.note(head.eqn, None if head.eqn in fused else reasons[head.eqn])
    edit.replace_all(graph.eqns, rebuilt=rebuilt)


def _obstacle(graph: Graph, eqn: JaxprEqn) -> str | None:
    """Why an output layer cannot run in chunks, whatever follows it."""
    atoms, treatment = (*eqn.invars, *eqn.outvars), graph.treatment(eqn)
    if not all(isinstance(n, int) for atom in atoms for n in equations.shape(atom)):
        return "its sizes are symbolic"
    if equations.size(eqn.outvars[0]) < MIN_LOGITS:
        return FEW_LOGITS
    if graph.place.has_custom_rule or graph.place.in_derivative_rule:
        # In a rule, one loop would compute both results and tangents, which JAX could not separate.
        return "it is inside a function with a custom derivative rule"
    if any(jax_internals.defers_a_sum(equations.aval(atom)) for atom in atoms):
        return "it has an unreduced sharding"
    is_plain = all(equations.dtype(atom) in (*HALF, FLOAT32) for atom in atoms)
    is_ordered = eqn.params.get("reduction_order") is not None
    if treatment and treatment.half is None and (is_ordered or not is_plain):
        return treatment.reason
    return None


def _no_gain(graph: Graph, head: Head) -> str | None:
    """Why chunks would be slower or larger than the whole logits, if they would.

    Chunks copy the features and their fp32 gradient, and each one reads and writes the weights'
    gradient. The limits are where that ties with what they save, in `benchmarks/option_costs.py`.
    """
    if head.vocab_size < max(2 * head.width, min(16 * head.width, 4096)):
        return "it has too few logits for each token to gain from running in chunks"
    least = min(4 * head.width, 2 * chunks.MIN_ROWS) * head.devices
    # A backward pass would keep the logits of every repetition, however few tokens each has.
    if head.token_count < least and not _is_repeated(graph):
        return f"it has fewer than {least:,} tokens, too few to gain from running in chunks"
    return None


def _is_repeated(graph: Graph) -> bool:
    return bool(graph.place.repetitions) or graph.place.iterations > 1


def _may_keep_gradients(graph: Graph, plan: ChunkedPart, is_tied: bool) -> bool:
    """Whether the forward loop may compute the gradients, which then are its residuals.

    One such gradient of the weights costs nothing, since the backward pass needs its memory anyway.
    But each iteration of a loop would keep its own, and so would each lane of a `vmap`, and each
    layer that `is_tied` to another's weights.
    """
    if graph.place.is_eager or plan.nonlinear_rules or "vmap" in graph.place.repetitions:
        return False
    if not (is_tied or _is_repeated(graph)):
        return True
    # The gradients are fp32, and take the place of half logits.
    return all(
        4 * sum(map(equations.size, head.eqn.invars)) <= 2 * equations.size(head.eqn.outvars[0])
        for head in plan.heads
    )


def _heads(graph: Graph, eqn: JaxprEqn) -> list[Head]:
    """The matmul as a `Head`, once for each operand that may hold the tokens' features."""
    pairs = ((graph.role(atom), equations.shape(atom)) for atom in eqn.invars)
    ranks = [(not role.is_parameter, role.is_activation, len(shape)) for role, shape in pairs]
    return [Head(eqn, side) for side in (0, 1) if ranks[side] == max(ranks)]


def _rewritten(graph: Graph, edit: Editor, plan: ChunkedPart, is_tied: bool) -> list[JaxprEqn]:
    """The graph's equations, with the chunked part replaced by one call."""
    site, results = plan.heads[0].eqn, list(plan.results)
    if not results:
        raise Declined("nothing reads its logits")
    total = None
    if _may_keep_gradients(graph, plan, is_tied):
        active = [var for var, each in plan.results.items() if each.slot in plan.differentiated]
        total = matching.find_total(plan.left, graph.outvars, active, plan.later | set(results))
    if not graph.place.is_eager and any(_is_kept_whole(graph, plan, x, total) for x in plan.inputs):
        raise Declined("an fp32 array as wide as its logits would be saved anyway")
    read = [x for head in plan.heads for x in head.eqn.invars] + [x.var for x in plan.inputs]
    read += total.others if total else []
    inputs = list(dict.fromkeys(equations.variables(filter(None, read))))
    outs = [*results, *([total.var] if total else [])]
    fn = calls.with_our_rule(functools.partial(_in_chunks, graph, plan, total, inputs))
    if (traced := edit.trace(fn, [var.aval for var in inputs], site, outs)) is None:
        raise Declined("its shardings cannot be split into chunks")
    new = Replacement(graph, site, (), ())
    new.splice(traced, inputs, outs)
    left = [eqn for eqn in plan.left if not (total and total.var in eqn.outvars)]
    # The new equations go after their last input. An earlier equation moves behind them only if it
    # must wait for their results.
    ends = (n + 1 for n, eqn in enumerate(left) if not set(inputs).isdisjoint(eqn.outvars))
    place = max(ends, default=0)
    waiting, before, after, is_effect_waiting = set(outs), [], [], False
    for n, eqn in enumerate(left):
        reads = not waiting.isdisjoint(equations.variables(eqn.invars))
        if n >= place or reads or (eqn.effects and is_effect_waiting):
            after.append(eqn)
            waiting.update(eqn.outvars)
            is_effect_waiting |= bool(eqn.effects)
        else:
            before.append(eqn)
    return equations.live([*before, *new.eqns, *after], graph.outvars)


def _is_kept_whole(graph: Graph, plan: ChunkedPart, each: Input, total: Total | None) -> bool:
    """Whether a wide input, such as a teacher's logits, gives the loop a new residual that wide."""
    if each.var is None or plan.is_input(each.var, each.tokens):
        return False
    is_from_a_layer = Role.LAYERS in graph.role(each.var)
    if total:  # the residual would be its gradient
        return is_from_a_layer and each.slot in plan.differentiated
    return is_from_a_layer or each.tokens.drops_some


def _in_chunks(
    graph: Graph, plan: ChunkedPart, total: Total | None, inputs: list[Var], *arrays: Array
) -> list[Array]:
    """Computes the chunked part: takes its inputs, and returns its results and then any total."""
    values = Environment(inputs, arrays)
    operands = []
    for head, slot in zip(plan.heads, plan.logits, strict=True):
        lhs, rhs = (to(jnp.asarray(x), FLOAT32) for x in values.read(head.eqn.invars))
        features, weights = (rhs, lhs) if head.side else (lhs, rhs)
        pair = [_features_in_rows(head, features, plan.rows), _aligned(head, weights)]
        operands += pair if slot in plan.differentiated else lax.stop_gradient(pair)
    operands += [_operand(plan, each, values) for each in plan.inputs]
    layers = _output_layers(graph, plan, jax.typeof(operands[0]))

    def result(var: Var, rows: Array) -> Array:
        x = plan.results[var].tokens.from_rows(rows).astype(equations.dtype(var))
        return jax_internals.sharded_as(x, equations.aval(var))

    if total is None:
        return list(map(result, plan.results, chunks.run(layers.work, *operands)))
    places = {var: n for n, var in enumerate(plan.results) if var in total.results}

    def total_from(rows: dict[int, Array], others: list[Array]) -> Array:
        known = Environment(total.others, others)
        known.write(places, [result(var, rows[n]) for var, n in places.items()])
        known.run(total.eqns)
        return known[total.var]

    value, rows = layers.with_total(
        total_from, list(places.values()), operands, values.read(total.others)
    )
    return [*map(result, plan.results, rows), value]


def _features_in_rows(head: Head, features: Array, rows: tuple[int, int]) -> Array:
    """The input of an output layer, laid out as (*rows, *contracted dimensions)."""
    summed = head.eqn.params["dimension_numbers"][0][head.side]
    last = jnp.moveaxis(features, summed, range(-len(summed), 0))
    return last.reshape(*rows, *(features.shape[n] for n in summed))


def _aligned(head: Head, weights: Array) -> Array:
    """Pads a vocabulary to a multiple of 8, as XLA would otherwise do for cuBLAS in each chunk."""
    free = equations.free_axes(head.eqn.params["dimension_numbers"], 1 - head.side, weights.ndim)
    if len(free) > 1 or not head.vocab_size % 8 or jax.typeof(weights).sharding.spec[free[0]]:
        return weights
    return jnp.pad(weights, [(0, -head.vocab_size % 8 * (n in free)) for n in range(weights.ndim)])


def _operand(plan: ChunkedPart, each: Input, values: Environment) -> Array:
    """An input of the per-token function, laid out for `in_chunks`."""
    if each.var is None:
        index = jnp.arange(plan.heads[0].token_count).reshape(plan.rows)
        return each.tokens.in_rows(each.tokens.from_rows(index), plan.rows) == index
    x = jnp.asarray(values[each.var])
    x = each.tokens.in_rows(x, plan.rows) if each.tokens.present else x
    x = x.astype(chunk_dtype(x.dtype))
    return x if each.slot in plan.differentiated else lax.stop_gradient(x)


def _output_layers(graph: Graph, plan: ChunkedPart, features: ShapedArray) -> OutputLayers:
    """Packages a plan's layers and its function of one token, to be run in chunks."""
    shapes = [head.tokens.token_shape(equations.shape(head.eqn.outvars[0])) for head in plan.heads]
    others = []
    for var, tokens, _ in plan.inputs:
        shapes.append(tokens.token_shape(equations.shape(var)) if var else ())
        half = equations.dtype(var) if var and equations.dtype(var) in HALF else None
        others.append(ChunkOperand(var is None or bool(tokens.present), half))
    results = []
    for var, (_, tokens) in plan.results.items():
        own = [size for n, size in enumerate(equations.shape(var)) if n not in tokens.dimensions]
        spec = jax.P(*features.sharding.spec[:2], *[None] * len(own))
        aval = features.update(
            shape=(*plan.rows, *own), sharding=features.sharding.update(spec=spec)
        )
        results.append(
            Result(True, aval.update(dtype=chunk_dtype(equations.dtype(var)), weak_type=False))
        )
    slots = [*plan.logits, *(each.slot for each in plan.inputs)]
    fn = following.as_function(plan.steps, slots, [each.slot for each in plan.results.values()])

    sizes = [head.vocab_size for head in plan.heads]  # `per_token` must not keep the graph alive

    def per_token(*arrays: Array) -> list[Array]:
        logits = [x[:size] for x, size in zip(arrays, sizes, strict=False)]
        found = fn(*map(jnp.reshape, (*logits, *arrays[len(logits) :]), shapes))
        return [x.reshape(each.type.shape[2:]) for x, each in zip(found, results, strict=True)]

    return OutputLayers([_layer(graph, head) for head in plan.heads], others, per_token, results)


def _layer(graph: Graph, head: Head) -> Layer:
    """An output layer's matmul, in the form that runs on a chunk."""
    treatment, dtypes = graph.treatment(head.eqn), set(map(equations.dtype, head.eqn.invars))
    half = treatment and treatment.half
    if treatment and treatment.reason == rounding.ALREADY_HALF and len(dtypes) == 1:
        half = dtypes.pop()
    rank = equations.rank(head.eqn.invars[1 - head.side])
    summed = tuple(n - rank for n in head.eqn.params["dimension_numbers"][0][1 - head.side])
    return Layer(summed, half and graph.storage(head.eqn, half), head.eqn.params["precision"])


def loss_warnings(notes: Sequence[Note]) -> Iterator[str]:
    """The warning for a call that has a large output layer, and in which no loss was fused."""
    large = [note for note in notes if note.name == "loss" and note.reason != FEW_LOGITS]
    reasons = list(dict.fromkeys(note.reason for note in large))
    policies = filter(None, (note.region.fused_loss_policy for note in large))
    if None in reasons or all("loss" in policy.silent for policy in policies):
        return
    because = " or ".join(map(str, reasons))
    message = f"mpjax found an output layer and could not fuse its loss, because {because}."
    if matching.OUTSIDE in reasons:
        policy = dataclasses.replace(large[0].region.policy, fused_loss=True)
        message += (
            " loss=fused needs the layer and its loss in one function that does not return the "
            "logits. Only mpjax.grad under jax.jit arranges that by itself. Add this line: loss_fn "
            f"= mpjax.autocast(loss_fn, '{policy}')"
        )
    yield message
