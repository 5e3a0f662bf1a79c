"""`audit` and its result: the `Report`, which shows itself as text, as HTML and as a plot."""

import collections
import dataclasses
import functools
import html
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp

from mpjax._src.audit import advice, probes, repairs, sites
from mpjax._src.audit.comparison import Baseline, Choices, Loop, Measure
from mpjax._src.audit.non_finite import NonFinite
from mpjax._src.audit.program import AuditedCall, Program
from mpjax._src.call import callables
from mpjax._src.compat import jax_internals
from mpjax._src.fused_loss import matching
from mpjax._src.util.text import percent, printable, table

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure, SubFigure

_OUTSIDE = (
    "To see whether the loss after {} is fused, audit mpjax.autocast(loss_fn, policy), which is "
    "what mpjax.grad runs under jax.jit. In the function given here it is not fused, since {}."
)
_SHOWN = 12  # how many rows of the table, and items of each list, are shown
_MAX_LABELS = 30  # in the plot
_RED = "#d62728"
_COLUMNS_FROM_SHAPES = ("module", "dtype", "FLOPs", "half prec.")
_COLUMNS_FROM_VALUES = ("error share", "largest", "headroom", "underflow", "rounding")


def audit(fn: Callable[..., object], /, *args: object, **kwargs: object) -> "Report":
    """Reports how far `fn(*args, **kwargs)` is from fp32, and what to change.

    `fn` should call a model or function with a policy. It runs several times, and no model or state
    is changed. If it returns a scalar loss, alone or first in a tuple, the gradients are checked
    too. Given `jax.ShapeDtypeStruct`s, nothing runs, and the report omits errors and overflows.

    Examples:
      >>> model = mpjax.with_policy(nn.Sequential([nn.Dense(4)]), "mixed_float16")
      >>> x = jnp.full((2, 4), 1e5)
      >>> report = audit(model.apply, model.init(jax.random.key(0), x), x)
      >>> report.overflows, report.suggested_rules
      (['layers_0'], {'layers_0': 'float32'})
    """
    callables.require_function(fn, "audit")
    if not jax_internals.is_eager():
        raise TypeError(
            "audit measures real values, so it cannot run under jax.jit, jax.grad or jax.vmap. "
            "Call it outside them, and pass it the transformed function."
        )
    call = AuditedCall(fn, args, kwargs)
    baseline, real = Baseline(call), call.converted()
    watched = baseline.sites
    report = functools.partial(
        Report,
        half_share=sites.flop_share(watched),
        float8_share=sites.flop_share(watched, bits=8),
        underflows=sites.float8_underflows(watched),
        overflows=baseline.overflows,
        suggested_rules=repairs.rules_against_overflow(watched),
        attention=list(probes.attention_outcomes(baseline.notes)),
        passes=probes.pass_outcomes(baseline.notes),
        saved_bytes=_saved_bytes(real, call.marked) if call.is_abstract or real.has_loss else None,
        search=functools.partial(repairs.rules_for, call),
    )
    if call.is_abstract:
        verdict = "Only shapes were given. Audit real arrays to see errors and overflows."
        return report(
            verdict=" ".join([verdict, *advice.low_share_remark(watched)]),
            advice=advice.table_advice(call) + advice.flop_advice(watched),
            rows=sites.rows(watched, {}),
            loss_scales=None,
            has_values=False,
        )
    diagnosis = advice.Diagnosis(baseline, real)
    (outputs, *gradients), first = diagnosis.comparisons, diagnosis.first_non_finite
    return report(
        verdict=diagnosis.verdict(),
        advice=diagnosis.advice(),
        rows=sites.rows(watched, diagnosis.blame.shares()),
        loss_scales=None if first and first.in_float32 else baseline.loss_scales,
        output_error=outputs.error,
        gradient_error=gradients[0].error if gradients else None,
        differentiated=call.differentiated() if gradients else None,
        blamed=diagnosis.blamed.measure,
        first_non_finite=first,
        loops=diagnosis.comparisons[-1].loops,
        choices=outputs.choices,
    )


class SavedBytes(NamedTuple):
    """The bytes that the forward pass keeps for the backward pass."""

    with_policy: int
    without_policy: int


def _saved_bytes(real: Program, plain: Program) -> SavedBytes | None:
    try:
        sizes = SavedBytes(real.saved_bytes(), plain.saved_bytes())
    except (ValueError, NotImplementedError):  # it has no backward pass
        return None
    return sizes if any(sizes) else None


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What `audit` found. Print it, or show it in a notebook.

    Attributes:
      verdict: whether to trust the conversion.
      advice: what to change, worst first.
      output_error: the relative L2 error of all floating outputs against fp32.
      gradient_error: that of all gradients, if the function returns a loss.
      differentiated: which arguments were differentiated, in words.
      blamed: which of those two errors `Row.error_share` refers to.
      first_non_finite: a `NonFinite`, if there is a NaN or inf.
      half_share: the share of the forward pass's matmul FLOPs in half precision or fp8, from 0 to
        1.
      float8_share: the share in fp8.
      underflows: how many fp8 inputs and weights round to zero, and how many were nonzero.
      overflows: the module paths or source lines that overflow, in order of execution.
      suggested_rules: rules for `with_policy` that fix the overflows.
      loss_scales: the lowest and highest loss scale at which the gradients fit.
      rows: a `Row` for each module or source line, in order of execution.
      loops: the `while_loop`s that take a different number of iterations than in fp32.
      choices: for each `top_k`, `argmax` and `argmin`, the share of indices that change.
      attention: each attention's `name`, and the `reason` if it is not fused. A fused one has its
        mask's `form`, and on a CPU the `devices` that would fuse it.
      passes: where each optimisation was applied, or why not.
      saved_bytes: the bytes kept for the backward pass, `with_policy` and `without_policy`.
      has_values: false if `audit` was given shapes.
    """

    half_share: float
    overflows: list[str]
    suggested_rules: dict[str, str]
    advice: list[str]
    loss_scales: tuple[float, float] | None
    rows: list[sites.Row]
    attention: list[probes.AttentionOutcome] = dataclasses.field(default_factory=list)
    verdict: str = ""
    output_error: float | None = None
    gradient_error: float | None = None
    blamed: Measure | None = None
    first_non_finite: NonFinite | None = None
    loops: list[Loop] = dataclasses.field(default_factory=list)
    choices: list[Choices] = dataclasses.field(default_factory=list)
    passes: list[probes.PassOutcome] = dataclasses.field(default_factory=list)
    saved_bytes: SavedBytes | None = None
    has_values: bool = True
    float8_share: float = 0.0
    differentiated: str | None = None
    underflows: tuple[int, int] = (0, 0)
    search: dataclasses.InitVar[Callable[[float], dict[str, str]] | None] = None

    def __post_init__(self, search: Callable[[float], dict[str, str]] | None) -> None:
        vars(self)["_search"] = search

    def rules_for(self, tolerance: float) -> dict[str, str]:
        """Returns rules for `with_policy` that bring both overall errors within `tolerance`.

        It prefers few rules and cheap modules, and checks them by running the call. If the model
        has rules already, merge them as `new | old | new`, so that the new ones win.

        Raises:
          ValueError: if no rules suffice. The message says what to change instead.
        """
        if (search := vars(self).get("_search")) is None:
            raise ValueError("A copied or pickled report has no model to run. Call audit again.")
        return search(tolerance)

    def table(self, max_rows: int | None = _SHOWN) -> str:
        """Returns the printed report. `max_rows=None` adds every row and optimisation."""
        cells = _cells(self, max_rows)
        grid = [table(cells, "<<" + ">" * (len(cells[0]) - 3) + "<")] if self.rows else []
        head = "\n".join(map(printable, (self.verdict, _summary(self))))
        return "\n\n".join([head, *grid, "\n".join(map(printable, _notes(self, max_rows)))]).strip()

    def to_dict(self) -> dict[str, Any]:
        """Returns the report as JSON data. Non-finite numbers become `None`."""
        return _for_json(dataclasses.asdict(self))

    def plot(self, ax: "Axes | None" = None) -> "Figure | SubFigure":
        """Draws each module's magnitudes and its share of the error; returns the figure."""
        if not self.has_values:
            raise ValueError("The plot shows values, so audit arrays in place of shapes.")
        return _plot(self, ax)

    def __repr__(self) -> str:
        return self.table()

    def _repr_html_(self) -> str:
        columns, *cells = _cells(self, _SHOWN)
        rows = _html_row("th", columns) + "".join(_html_row("td", texts) for texts in cells)
        notes = html.escape("\n".join(_notes(self, _SHOWN)))
        return (
            f"<p><strong>{html.escape(self.verdict)}</strong></p><p>{html.escape(_summary(self))}</p>"
            f'<table>{rows}</table><pre style="white-space:pre-wrap">{notes}</pre>'
        )

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_search"}

    def __setstate__(self, state: dict[str, object]) -> None:
        # A report from an earlier release lacks some fields.
        vars(self).update(vars(Report(0, [], {}, [], None, [])), **state)


def _for_json(value: object) -> Any:
    """Converts to what JSON can hold."""
    value = value._asdict() if hasattr(value, "_asdict") else value
    if isinstance(value, dict):
        return {key: _for_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_for_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _summary(report: Report) -> str:
    """The line under the verdict: the share in half, and what overflows."""
    is_partial = any(x.endswith(sites.UNCOUNTED) for row in report.rows for x in row.reasons)
    which = "the matmul FLOPs that can be counted" if is_partial else "matmul FLOPs"
    summary = f"{report.half_share:.1%} of {which} run in half precision"
    summary += f" or less, and {report.float8_share:.1%} in fp8." if report.float8_share else "."
    if is_partial:
        summary += " Others run in fp32."
    if report.overflows:
        summary += f" {len(report.overflows)} of {len(report.rows)} modules or lines overflow."
    elif report.has_values:
        summary += " Nothing overflows."
    if report.underflows[1]:
        summary += " {:,} of {:,} quantised values underflow.".format(*report.underflows)
    return summary


def _cells(report: Report, most: int | None) -> list[list[str]]:
    """The table as strings: the header, then the most worrying rows."""
    why = "why the precision is not lower" if any(row.reasons for row in report.rows) else ""
    cells = [[*_COLUMNS_FROM_SHAPES, *(_COLUMNS_FROM_VALUES if report.has_values else ()), why]]
    for row in sorted(report.rows, key=_concern)[:most]:
        measured = [
            "" if row.error_share is None else f"{row.error_share:.1%}",
            f"{row.largest:.3g}",
            f"{row.headroom:.3g}x" if row.headroom < 1e6 else "ample",
            f"{row.underflow_share:.1%}",
            f"{row.rounding_error:.1e}" if row.rounding_error else "0",
        ]
        from_shapes = row.name, row.dtype, f"{row.flops:.2g}", f"{row.half_share:.0%}"
        remarks = "; ".join(("OVERFLOWS", *row.reasons) if row.headroom < 1 else row.reasons)
        cells.append([*from_shapes, *(measured if report.has_values else ()), remarks])
    return cells


def _concern(row: sites.Row) -> tuple[int, float]:
    """Returns a sort key that puts the most worrying rows first.

    The order is overflow or near overflow, a large share of the error, heavy underflow, and then
    fp32 matmuls.
    """
    share = row.error_share or 0
    if row.headroom < 8:
        return 0, row.headroom
    if share > 0.1:
        return 1, -share
    if row.underflow_share > 0.25:
        return 2, -row.underflow_share
    is_wide = row.reasons and row.half_share < 1
    return (3, -row.flops * (1 - row.half_share)) if is_wide else (4, -share)


def _html_row(tag: str, texts: Sequence[str]) -> str:
    style = f' style="color:{_RED};font-weight:bold"' if "OVERFLOWS" in texts[-1] else ""
    return f"<tr{style}>" + "".join(f"<{tag}>{html.escape(t)}</{tag}>" for t in texts) + "</tr>"


def _notes(report: Report, most: int | None) -> Iterator[str]:
    """The lines under the table. `most` limits the length of each list."""
    if most is not None and (hidden := len(report.rows) - most) > 0:
        yield f"{hidden} more rows: print(report.table(max_rows=None))"
    if shares := [row.error_share for row in report.rows if row.error_share is not None]:
        note = f"The error share is each row's share of the error in the {report.blamed}s."
        rest = f"Casts and stored values outside these rows cause {1 - sum(shares):.0%}."
        yield f"{note} {rest}" if sum(shares) < 0.99 else note
    if report.differentiated:
        yield f"The gradients are taken with respect to {report.differentiated}."
    elif report.has_values and report.output_error is not None:
        yield "Gradients were not checked. To check them, audit a function that returns the loss."
    yield from _behaviour_notes(report, most)
    yield from _pass_notes(report, most)
    if any("float16" in row.dtype.split("+") for row in report.rows):
        yield from _loss_scale_note(report)
    if report.suggested_rules:
        rules = [f"    {key!r}: {policy!r}," for key, policy in report.suggested_rules.items()]
        yield from ["Give with_policy these rules:", "rules={"]
        yield from [*_capped(rules, most, "suggested_rules"), "}"]
    if unsaid := [f"    {line}" for line in report.advice if not report.verdict.endswith(line)]:
        yield from ["Advice:", *_capped(unsaid, most, "advice")]


def _behaviour_notes(report: Report, most: int | None) -> Iterator[str]:
    """The notes on a NaN, and on loops and choices that differ from fp32's."""
    if (first := report.first_non_finite) and not any(str(first) in x for x in report.advice):
        yield str(first)
    loops = [
        f"The loop at {x.line} takes {x.turns:,} iterations, and {x.turns_in_float32:,} in fp32."
        for x in report.loops
        if not x.is_far_longer  # far longer loops are covered by the advice
    ]
    choices = [
        f"{percent(each.changed_share)} of the {each.total:,} {each.operation} choices in "
        f"{each.name} differ from fp32's."
        for each in sorted(report.choices, key=lambda each: -each.changed_share)
    ]
    yield from [*_capped(loops, most, "loops"), *_capped(choices, most, "choices")]


def _pass_notes(report: Report, most: int | None) -> Iterator[str]:
    """The notes on what is fused, on memory, and in a full report on every pass."""
    if report.attention:
        unfused = [f"    {name} is not fused: {why}" for name, why in report.attention if why]
        total = len(report.attention)
        yield f"Attention is fused in {total - len(unfused)} of {total} places."
        forms = collections.Counter((x.form, x.devices) for x in report.attention if x.form)
        for (form, devices), count in forms.items():
            where = f", supported on {', '.join(devices)}" if devices else ""
            yield f"    {count} with the mask type '{form}'{where}"
        yield from _capped(unfused, most, "attention")
    for _, reason, places in (each for each in report.passes if each.name == "loss"):
        how = "is not fused, since {}." if reason else "is fused."
        line = _OUTSIDE if reason == matching.OUTSIDE else "The loss after {} " + how
        yield from _capped([line.format(place, reason) for place in places], most, "passes")
    if report.saved_bytes:
        ours, plain = map(_format_bytes, report.saved_bytes)
        yield f"The forward pass keeps {ours} for the backward pass ({plain} without the policy)."
    declined = [each for each in report.passes if each.reason and not report.has_values]
    for name, reason, places in report.passes if most is None else declined:
        where = f"{places[0]} and {len(places) - 1} more" if len(places) > 1 else places[0]
        outcome = f"not applied at {where}: {reason}" if reason else f"applied at {where}"
        yield f"Optimisation '{name}' is {outcome}."


def _loss_scale_note(report: Report) -> Iterator[str]:
    """The range of loss scales, unless the forward pass fails, which no scale can repair.

    In a sound conversion, the gradients that no scale fits are too small to matter.
    """
    direction = report.first_non_finite and report.first_non_finite.direction
    if not report.loss_scales or report.overflows or direction == "forward":
        return
    low, high = (round(math.log2(scale)) for scale in report.loss_scales)
    if low <= high:
        yield f"Loss scales from 2**{low} to 2**{high} keep the gradients within fp16's range."
    elif not report.verdict.startswith(advice.SOUND):
        yield (
            f"No loss scale fits all gradients: some overflow above 2**{high}, and others lose "
            f"digits below 2**{low}. Use bfloat16, or jax.grad, which scales each matmul by itself."
        )


def _format_bytes(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:.4g} {['B', 'KiB', 'MiB', 'GiB', 'TiB'][power]}"


def _capped(lines: list[str], most: int | None, field: str) -> list[str]:
    """Shortens a list, and says in which field of the report the rest is."""
    if most is None or len(lines) <= most:
        return lines
    return [*lines[:most], f"    ... and {len(lines) - most} more in report.{field}"]


def _plot(report: Report, ax: "Axes | None") -> "Figure | SubFigure":
    """Draws the range of each row against those of fp16 and bf16, with its blame beside it."""
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("Report.plot needs matplotlib: pip install matplotlib") from error
    rows = [row for row in report.rows if row.largest]
    if ax is None:
        height = 2.2 + 0.2 * min(len(rows), _MAX_LABELS)
        figure = pyplot.figure(figsize=(12, height), layout="constrained")
        ax, side = figure.subplots(ncols=2, width_ratios=(3, 1))
    else:
        side = ax.inset_axes((1.03, 0, 0.35, 1))
    fp16, bf16 = jnp.finfo(jnp.float16), jnp.finfo(jnp.bfloat16)
    least, normal, most = map(float, (fp16.smallest_subnormal, fp16.smallest_normal, fp16.max))
    smallest, largest = [row.smallest for row in rows], [row.largest for row in rows]
    left, right = min([least, *smallest]) / 10, max([most, *largest]) * 10
    lowest, highest = float(bf16.smallest_normal), float(bf16.max)
    ax.axvspan(lowest, highest, color="#fdf3dc", label="bf16: 1e-38 to 3e38")
    ax.axvspan(normal, most, color="#cfe5f3", label="fp16: 6e-5 to 65504")
    ax.axvspan(least, normal, color="#e8f2f9", label="fp16, with fewer digits")
    colours = [_RED if r.headroom < 1 else "#1f5f8b" if r.half_share else "#777777" for r in rows]
    places, width = range(len(rows)), 2.5 if len(rows) <= _MAX_LABELS else 1.0
    ax.hlines(places, smallest, largest, colors=colours, linewidth=width)
    ax.scatter([row.typical for row in rows], places, c=colours, s=9 * width, zorder=3)
    labelled = _rows_to_label(rows)
    names = [printable(rows[n].name) for n in labelled]
    ax.set_yticks(labelled, names, fontsize=8, parse_math=False)
    for label, place in zip(ax.get_yticklabels(), labelled, strict=True):
        label.set_color(colours[place])
    ax.set(xscale="log", xlim=(max(left, 1e-16), right), ylim=(len(rows), -1))
    ax.set_xlabel(
        "magnitude: smallest, typical (dot) and largest; red overflows, grey is not converted"
    )
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False, fontsize=8)
    if any(row.error_share for row in rows):
        side.barh(places, [100 * (row.error_share or 0) for row in rows], color=colours)
        off = report.gradient_error if report.blamed == "gradient" else report.output_error
        side.set(ylim=(len(rows), -1), yticks=[], xlabel="share of the error, %")
        side.set_title(f"The {report.blamed}s are off by {percent(off or 0)}", fontsize=9)
    else:
        side.remove()
    return ax.figure


def _rows_to_label(rows: Sequence[sites.Row]) -> list[int]:
    """Picks the rows to label in the plot: the worst, as far as their names do not collide."""
    spacing = 0.6 * len(rows) / _MAX_LABELS
    chosen: list[int] = []
    for place in sorted(range(len(rows)), key=lambda n: _concern(rows[n])):
        if all(abs(place - other) > spacing for other in chosen):
            chosen.append(place)
    return sorted(chosen[:_MAX_LABELS])
