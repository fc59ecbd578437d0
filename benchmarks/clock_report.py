"""Tables and plots from the results of `benchmarks.clock`."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from .common import publish

COLOURS = {"stock shuffle": "C3", "stock buffer": "C1", "random": "C7", "full pair": "C4", "tree": "C0"}


def to_reach(target: float, runs: pd.DataFrame, column: str) -> float:
    """From two whole runs, each with its own decay, by a straight line between them on log scales.

    A target that the shorter run beats gets that run's figure. One that the longer misses is extrapolated.
    """
    short, full = runs.sort_values("epochs")[["train", column]].to_numpy()
    if short[0] <= target or short[0] <= full[0]:
        return short[1] if short[0] <= target else np.nan
    share = np.log(short[0] / target) / np.log(short[0] / full[0])
    return short[1] * (full[1] / short[1]) ** share


def verdict(means: pd.DataFrame) -> dict[str, float]:
    full = means[means.epochs == means.epochs.max()].set_index("contender")
    # The lower loss and the shorter time, so that one unlucky seed of stock Ray does not flatter ours.
    stock = full.loc[["stock shuffle", "stock buffer"], ["train", "seconds"]].min()
    tree = means[means.contender == "tree"]
    seconds, pair = to_reach(stock.train, tree, "seconds"), full.reindex(["full pair"]).iloc[0]
    random = full.loc["random"]
    return {
        "stock_s": stock.seconds,
        "ours_s": seconds,
        "against_stock": seconds / stock.seconds,
        "against_random": to_reach(random.train, tree, "seconds") / random.seconds,
        "epoch_factor": random.epochs / to_reach(random.train, tree, "epochs"),
        "gain": 1 - full.train["tree"] / random.train,
        "pair_gain": 1 - pair.train / random.train,
        "time_against_pair": full.seconds["tree"] / pair.seconds,
    }


def plot(runs: pd.DataFrame, file: Path) -> None:
    groups = runs.groupby("task", sort=False)
    figure = Figure(figsize=(9, 2.8 * len(groups)), layout="constrained")
    for (by_epochs, by_seconds), (task, group) in zip(
        figure.subplots(len(groups), 2, squeeze=False), groups, strict=True
    ):
        for (contender, epochs), same in group.groupby(["contender", "epochs"], sort=False):
            seconds, losses = np.median(same.curve.tolist(), axis=0).T
            style = {"color": COLOURS[contender], "linestyle": "-" if epochs == group.epochs.max() else "--"}
            by_epochs.plot(np.arange(1, epochs + 1), losses, label=f"{contender}, {epochs} epochs", **style)
            by_seconds.plot(seconds, losses, **style)
        by_epochs.set(xlabel="epochs", ylabel=f"{task}: mean loss in the epoch", yscale="log")
        longest = group.seconds[group.contender != "full pair"].max()
        by_seconds.set(xlabel="seconds", yscale="log", xlim=(0, longest * 1.05))
        by_epochs.legend(fontsize=7)
    figure.savefig(file, dpi=80)


def plot_headline(verdicts: pd.DataFrame, file: Path) -> None:
    figure = Figure(figsize=(7, 3), layout="constrained")
    axes = figure.subplots()
    ratios = verdicts.pivot(index="task", columns="batch", values="against_stock").add_prefix("global batch ")
    ratios.plot.bar(ax=axes, rot=0, xlabel="", ylabel="time to the same loss, stock Ray = 1")
    axes.axhline(1, color="black", linewidth=1)
    axes.legend(title=None)
    figure.savefig(file, dpi=100)


def report(folder: Path) -> None:
    runs = pd.DataFrame([run for file in sorted(folder.glob("clock-*.json")) for run in json.loads(file.read_text())])
    groups = runs.groupby(["task", "batch", "contender", "epochs"], sort=False)
    figures = ["train", "held_out", "seconds"]
    means = groups[figures].mean().join(groups[figures].std().add_suffix("_sd")).join(groups.size().rename("seeds"))
    means = means.join(groups.step_size.first()).reset_index()
    # One slow spell of the machine would spoil a mean.
    means["seconds"] = groups.seconds.median().to_numpy()
    publish(means, folder / "clock-runs.csv")
    verdicts = pd.DataFrame(
        {"task": task, "batch": batch, **verdict(group)} for (task, batch), group in means.groupby(["task", "batch"])
    )
    publish(verdicts, folder / "clock.csv")
    for batch, group in verdicts.groupby("batch"):
        mean = np.exp(np.log(group.against_stock).mean())
        print(f"Global batch {batch}: {mean:.2f} of stock Ray's time (geometric mean)")
        plot(runs[runs.batch == batch], folder / f"clock-{batch}.png")
    plot_headline(verdicts, folder / "clock.png")
