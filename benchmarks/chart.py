"""Draws docs/speed.png from the first table of times in docs/benchmarks.md."""

import itertools
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"
COLOURS = {
    "SharedReplayBuffer": "#0b6fb8",
    "cpprb MP": "#7fb069",
    "TorchRL private": "#f0b060",
    "TorchRL shared": "#d9663d",
    "plain copy": "#b0b0b0",
}


def read_times() -> dict[str, dict[str, float]]:
    text = (DOCS / "benchmarks.md").read_text()
    lines = itertools.takewhile(bool, text[text.index("| | SharedReplayBuffer") :].splitlines())
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return {
        case: {
            who: float(cell.replace(",", "")) for who, cell in zip(header[1:], cells, strict=True)
        }
        for case, *cells in rows
    }


def main() -> None:
    times = read_times()
    figure, panels = plt.subplots(3, 3, figsize=(10, 5), sharey=True, layout="constrained")
    for panel, (case, row) in zip(panels.T.flat, times.items(), strict=True):
        values = [row[who] for who in COLOURS]
        bars = panel.barh(list(COLOURS), values, color=list(COLOURS.values()))
        panel.bar_label(bars, [f"{value:,.{int(value < 100)}f}" for value in values], padding=3)
        panel.set(xticks=[], xlim=(0, 1.25 * max(values)), ylim=(len(values) - 0.4, -0.6))
        panel.set_title(case, loc="left", fontsize=11, fontweight="bold")
        panel.tick_params(left=False)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel(
        "Median µs per call; shorter is faster. Each panel has its own scale.", size=10
    )
    figure.savefig(DOCS / "speed.png", dpi=90)


if __name__ == "__main__":
    main()
