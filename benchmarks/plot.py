"""Draws the lines that train_step.py or convergence.py printed."""

import argparse
import json

import numpy as np
from contenders import NAMES
from matplotlib import pyplot

COLOURS = {
    "hand-bf16": "#e0892c",
    "hand-fp16": "#f2c18d",
    "mpjax-bf16": "#1f5f8b",
    "mpjax-bf16-lean": "#1f5f8b",
    "mpjax-fp8": "#2a7f62",
    "mpjax-fp16": "#7fb6d9",
}


def distinct(rows, *keys):
    return list(dict.fromkeys(tuple(row[key] for key in keys) for row in rows))


def grid(rows):
    """Every contender over hand-bf16, on the models that have that. A v5e has traffic for time."""
    compared = distinct([row for row in rows if row["contender"] == "hand-bf16"], "model")
    rows = [row for row in rows if (row["model"],) in compared]
    found = {(row["target"], row["model"], row["contender"]): row for row in rows}
    groups = distinct(rows, "target", "model")
    names = [name for name in NAMES if (name,) in distinct(rows, "contender")]
    figure, axes = pyplot.subplots(1, 2, figsize=(13, 6), sharey=True, layout="constrained")
    v5e = " (for a v5e, traffic)" if ("v5e",) in distinct(rows, "target") else ""
    measures = {
        "Temporary memory, from the compiler": lambda row: row["temp_MiB"],
        f"Estimated time{v5e}": lambda r: r.get("roofline_ms", r["traffic_GiB"]),
    }
    for ax, (title, measure) in zip(axes, measures.items(), strict=True):
        ratios = np.full((len(names), len(groups)), np.nan)
        for (target, model, name), row in found.items():
            at = names.index(name), groups.index((target, model))
            ratios[at] = measure(row) / measure(found[target, model, "hand-bf16"])
            ax.text(*at[::-1], f"{ratios[at]:.2f}", ha="center", va="center", fontsize=8)
        ax.imshow(np.log2(ratios), cmap="RdBu_r", vmin=-2, vmax=2, aspect="auto")
        ax.set_xticks(range(len(groups)), [f"{m}\n{target}" for target, m in groups], fontsize=8)
        ax.set_yticks(range(len(names)), names)
        ax.set_title(title, fontsize=10)
    figure.suptitle(
        "A train step over hand-bf16, in every row. Lower is better, and a blank does not apply."
    )
    return figure


def curves(rows):
    tasks = distinct(rows, "task")
    figure, axes = pyplot.subplots(
        1, len(tasks), figsize=(9, 3.6), layout="constrained", squeeze=False
    )
    for ax, (task,) in zip(axes[0], tasks, strict=True):
        for (name,) in distinct([row for row in rows if row["task"] == task], "contender"):
            runs = [row["loss"] for row in rows if (row["task"], row["contender"]) == (task, name)]
            steps, losses = (
                [int(step) for step in runs[0]],
                np.array([[*run.values()] for run in runs]),
            )
            if name == "fp32":
                ax.fill_between(
                    steps, losses.min(0), losses.max(0), color="0.8", label="fp32, range of seeds"
                )
            else:
                ax.plot(
                    steps, losses.mean(0), color=COLOURS[name], linewidth=1.2, label=f"{name}, mean"
                )
        ax.set(
            title=task,
            xlabel="step",
            ylabel="validation loss",
            yscale="log" if task == "resnet" else "linear",
        )
    axes[0, -1].legend(frameon=False, fontsize=8)
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lines", nargs="+", type=open)
    parser.add_argument("--output", required=True)
    args = parser.parse_args()
    rows = [json.loads(line) for file in args.lines for line in file]
    (curves if "task" in rows[0] else grid)(rows).savefig(args.output, dpi=110)


if __name__ == "__main__":
    main()
