"""A pytest plugin that writes each outcome down at once, so that a run that is killed keeps them."""

import textwrap
from pathlib import Path


class OutcomeWriter:
    def __init__(self, path):
        self._path = path

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self._write(report)

    def pytest_collectreport(self, report):
        if report.failed:
            self._write(report)

    def pytest_sessionfinish(self, exitstatus):
        with self._path.open("a") as file:
            print("STATUS", int(exitstatus), file=file)

    def _write(self, report):
        with self._path.open("a") as file:
            print(report.outcome.upper(), report.nodeid, file=file)
            if report.failed:
                print(textwrap.indent(report.longreprtext, "    "), file=file)


def pytest_addoption(parser):
    parser.addoption("--outcomes", type=Path, help="the file that each outcome is appended to")


def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # xdist's workers send their reports to the first process
        config.pluginmanager.register(OutcomeWriter(config.getoption("outcomes")))
