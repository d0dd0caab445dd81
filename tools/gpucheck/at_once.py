"""A pytest plugin that prints each failure and each new reason for a skip as it comes.

pytest keeps them for its summary, which a step that is killed at its time limit never reaches.
"""

import pytest

_reasons: set[str] = set()


def pytest_runtest_logreport(report: pytest.TestReport | pytest.CollectReport) -> None:
    if report.failed:
        print(f"\nFAILED {report.nodeid}\n{report.longreprtext}\n{report.capstderr}", flush=True)
    elif isinstance(report.longrepr, tuple):
        *_, reason = report.longrepr
        if reason not in _reasons:
            _reasons.add(reason)
            print(f"\n{reason}, first in {report.nodeid}", flush=True)


pytest_collectreport = pytest_runtest_logreport
