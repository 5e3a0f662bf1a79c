"""Draws the lines that convergence.py printed."""

import argparse
import json

import numpy as np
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
    curves(rows).savefig(args.output, dpi=110)


if __name__ == "__main__":
    main()
