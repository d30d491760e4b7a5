"""Prints figures as Markdown tables, and says which targets they miss."""

Table = dict[str, dict[str, float]]
# Who must be how many times as fast as whom, and on which workloads.
Targets = list[tuple[str, float, str, tuple[str, ...]]]


def show(title: str, table: Table) -> None:
    columns = list(next(iter(table.values())))
    print(f"\n{title}\n\n| | {' | '.join(columns)} |\n|---|{'---:|' * len(columns)}")
    for name, row in table.items():
        cells = (f"{value:,.{(value < 100) + (value < 2)}f}" for value in row.values())
        print(f"| {name} | {' | '.join(cells)} |")


def too_slow(times: Table, targets: Targets, title: str = "Median µs per call") -> list[str]:
    """Shows the times and their ratios, and returns the targets that they miss."""
    ratios = {
        case: {f"{ours} over {peer}": row[peer] / row[ours] for ours, _, peer, _ in targets}
        for case, row in times.items()
    }
    show(title, times)
    show("Times as fast", ratios)
    return [
        f"{case}: {ours} is {row[peer] / row[ours]:.2f} times {peer}, not {ratio:.3g}"
        for case, row in times.items()
        for ours, ratio, peer, workloads in targets
        if case.endswith(workloads) and row[peer] < ratio * row[ours]
    ]


def too_large(table: Table, column: str, most: float) -> list[str]:
    return [
        f"{case}: {row[column]:.2f} {column}" for case, row in table.items() if row[column] > most
    ]
