"""Prints the results as Markdown tables, and says which of them are not acceptable."""

import collections

from tests.upstream.buffer_tests import comparable
from tests.upstream.catalog import REQUIRED
from tests.upstream.causes import UNKNOWN, cause_of


def on_scripts(results):
    """Takes each script's failures, on stock and on ours. Returns the problems."""
    problems = []
    print("\n| Script | Stock | Ours | Cause |\n|---|---|---|---|")
    for name, (stock, ours) in results.items():
        cause = stock or (ours and cause_of(name, ours))
        outcomes = " | ".join("fails" if failure else "runs" for failure in (stock, ours))
        print(f"| `{name}` | {outcomes} | {cause} |")
        if ours and (name in REQUIRED or cause == UNKNOWN):
            problems.append(f"{name}: {ours}")
    on_ours = [not ours for stock, ours in results.values() if not stock]
    print(f"\nOf {len(results)} scripts, {len(on_ours)} run on stock, and {sum(on_ours)} on both.")
    return problems


def on_tests(results):
    """Takes each file's records, on stock and on ours. Returns the problems."""
    problems, causes, totals = [], collections.Counter(), [0, 0, 0, 0]
    print("\n| File | Tests | Pass on stock | Reach the swap | Pass on ours |")
    print("|---|---:|---:|---:|---:|")
    for name, (stock, ours) in results.items():
        if stock is None or ours is None:
            problems.append(f"{name}: pytest did not finish on {'ours' if stock else 'stock'}")
            continue
        reached = list(comparable(stock, ours))
        failed = [record for record in reached if record["outcome"] != "passed"]
        for record in failed:
            cause = cause_of(record["case"], record["error"])
            causes[cause] += 1
            if cause == UNKNOWN:
                problems.append(f"{record['case']}: {record['error']}")
        on_stock = sum(record["outcome"] == "passed" for record in stock.values())
        counts = len(stock), on_stock, len(reached), len(reached) - len(failed)
        totals = [total + count for total, count in zip(totals, counts, strict=True)]
        print(f"| `{name}` | {' | '.join(f'{count:,}' for count in counts)} |")
    print(f"| all | {' | '.join(f'{total:,}' for total in totals)} |")
    print("\n| Tests | Cause |\n|---:|---|")
    for cause, count in causes.most_common():
        print(f"| {count:,} | {cause} |")
    return problems
