"""Runs TorchRL's scripts and buffer tests on its lazy storages, and then on SharedStorage."""

import argparse
import functools
import json
import signal
import sys
import time
from pathlib import Path

from tests.offline import can_go_offline
from tests.upstream import buffer_tests, report, scripts
from tests.upstream.catalog import SCRIPTS
from tests.upstream.sandbox import ROOT


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m tests.upstream", description=__doc__)
    parser.add_argument("checkout", type=Path, help="a clone of TorchRL, which is only read")
    parser.add_argument("names", nargs="*", help="scripts and test files; all by default")
    parser.add_argument("--logs", type=Path, default=ROOT / "build/upstream", metavar="FOLDER")
    parser.add_argument(
        "--reuse",
        choices=("stock", "both"),
        help="take these results from the logs' folder, where it has them",
    )
    options = parser.parse_args()
    if not (files := buffer_tests.names(options.checkout)):
        parser.error(f"{options.checkout} has no test/rb; give the root of a clone of TorchRL")
    known = [*SCRIPTS, *files]
    if unknown := set(options.names) - set(known):
        parser.error(f"there is no {', '.join(sorted(unknown))}; choose from {', '.join(known)}")
    if not can_go_offline():
        parser.error("these programs run only in a network namespace, and none can be made")
    options.names = options.names or known
    return options


def on_both(name, run, options):
    results = []
    for side in ("stock", "ours"):
        saved = options.logs / f"{name}.{side}.json"
        if not (options.reuse in (side, "both") and saved.exists()):
            start = time.monotonic()
            result = run(options.checkout, saved.with_suffix(".log"), swapped=side == "ours")
            saved.write_text(json.dumps(result))
            print(f"{name} on {side} took {time.monotonic() - start:.0f} s", file=sys.stderr)
        results.append(json.loads(saved.read_text()))
    return results


def main():
    options = parse_options()
    # A shell's background job ignores SIGINT, and so would the programs that a test interrupts.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the current run is ended
    options.logs.mkdir(parents=True, exist_ok=True)
    of_scripts, of_tests = {}, {}
    for name in options.names:
        if name in SCRIPTS:
            of_scripts[name] = on_both(name, functools.partial(scripts.run, SCRIPTS[name]), options)
        else:
            of_tests[name] = on_both(name, functools.partial(buffer_tests.run, name), options)
    problems = report.on_scripts(of_scripts) if of_scripts else []
    problems += report.on_tests(of_tests) if of_tests else []
    if problems:
        sys.exit("\n".join([f"\nUnexpected failures, with logs in {options.logs}:", *problems]))


if __name__ == "__main__":
    main()
