"""A pytest plugin that writes one line of JSON for each of TorchRL's tests."""

import collections
import json
import os

import pytest

_cases = collections.Counter()
_reports = []


def pytest_runtest_logreport(report):
    _reports.append(report)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call):
    report = yield
    if call.excinfo:
        report.error = " ".join(call.excinfo.exconly().split())[:500]
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    _reports.clear()
    uses = os.path.getsize(os.environ["UPSTREAM_USES"])
    result = yield
    # A case's id may hold the storage's name, so the two runs are matched by position.
    function = item.nodeid.partition("[")[0].rpartition("/")[2]
    _cases[function] += 1
    worst = next((report for report in _reports if not report.passed), _reports[0])
    record = {
        "case": f"{function}#{_cases[function]}",
        "id": item.name,
        "outcome": worst.outcome,
        "error": getattr(worst, "error", ""),
        "used": os.path.getsize(os.environ["UPSTREAM_USES"]) > uses,
    }
    with open(os.environ["UPSTREAM_RECORDS"], "a") as file:
        file.write(json.dumps(record) + "\n")
    return result
