"""Draws the curves that the scripts beside this one saved in the current folder."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

TITLES = {"dqn_cartpole": "DQN on CartPole", "sac_pendulum": "SAC on Pendulum"}
LINES = {"shared": ("SharedStorage", "C0"), "stock": ("LazyMemmapStorage", "C1")}

figure, panels = plt.subplots(1, len(TITLES), figsize=(10, 3.6), layout="constrained")
for panel, (script, title) in zip(panels, TITLES.items(), strict=True):
    panel.set(title=title, xlabel="seconds", ylabel="mean return of the last episodes")
    for storage, (label, color) in LINES.items():
        for number, path in enumerate(sorted(Path().glob(f"{script}-{storage}-*.csv"))):
            seconds, _, returns = np.loadtxt(path, delimiter=",", skiprows=1, ndmin=2).T
            panel.plot(seconds, returns, color, linewidth=1, label=None if number else label)
figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
figure.savefig("curves.png", dpi=90)
print("Saved curves.png")
