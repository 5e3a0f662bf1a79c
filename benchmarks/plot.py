"""Draws the lines that train_step.py or convergence.py printed."""

import argparse
import json

import numpy as np
from matplotlib import pyplot

COLOURS = {
    "fp32": "#999999",
    "jmp-bf16": "#7b5ea7",
    "hand-bf16": "#e0892c",
    "hand-fp16": "#f2c18d",
    "mpjax-bf16": "#1f5f8b",
    "mpjax-fp16": "#7fb6d9",
}


def distinct(rows, *keys):
    return list(dict.fromkeys(tuple(row[key] for key in keys) for row in rows))


def bars(rows):
    figure, axes = pyplot.subplots(2, figsize=(9, 5.5), sharex=True, layout="constrained")
    groups, names = (
        distinct(rows, "target", "model"),
        ("fp32", "jmp-bf16", "hand-bf16", "mpjax-bf16"),
    )
    found = {(row["target"], row["model"], row["contender"]): row for row in rows}
    for ax, (key, title) in zip(
        axes, [("temp_MiB", "temporary memory"), ("traffic_GiB", "memory traffic")], strict=True
    ):
        for n, name in enumerate(names):
            present = [place for place, group in enumerate(groups) if (*group, name) in found]
            ratios = [
                found[*groups[p], name][key] / found[*groups[p], "hand-bf16"][key] for p in present
            ]
            drawn = ax.bar(
                np.array(present) + (n - 1.5) / 5, ratios, 0.19, color=COLOURS[name], label=name
            )
            ax.bar_label(drawn, fmt="%.2f", fontsize=7)
        ax.set(ylabel=f"{title}\nover by-hand", ymargin=0.12)
    axes[1].set_xticks(range(len(groups)), [f"{model}, {target}" for target, model in groups])
    axes[0].set_title("A train step, as XLA's compilers count it (lower is better)")
    figure.legend(
        *axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False
    )
    return figure


def curves(rows):
    tasks = distinct(rows, "task")
    figure, axes = pyplot.subplots(
        1, len(tasks), figsize=(9, 3.6), layout="constrained", squeeze=False
    )
    for ax, (task,) in zip(axes[0], tasks, strict=True):
        for (name,) in distinct(rows, "contender"):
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
    (curves if "task" in rows[0] else bars)(rows).savefig(args.output, dpi=110)


if __name__ == "__main__":
    main()
