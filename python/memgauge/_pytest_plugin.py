"""The marker `memory_budget`, which runs a test on a simulated GPU and checks its peak.

pytest imports this wherever memgauge is installed, so it imports the rest only for a marked test.
"""

from __future__ import annotations

import json
import os
import sys
import tempfile
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from memgauge._load import Trace

_MARKER = "memory_budget"
_RESULTS = "--memgauge-results"

# A test runs to its end, however many steps it takes.
_ALL_STEPS = 1 << 62

_SAME_PARAMETERS = (
    "the test must have the same parameters with and without a GPU; "
    'list "cuda" always, and leave it out with skipif'
)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(_RESULTS, help="used by memgauge itself, for the marker memory_budget")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        f"{_MARKER}(max_peak, *, max_reserved=None, gpu='h100', **options): run the test on a "
        "simulated GPU, and fail if it needs more memory.",
    )
    if path := config.getoption(_RESULTS):
        config.pluginmanager.register(_ResultWriter(path))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if config.getoption(_RESULTS):
        return
    for place, item in enumerate(items):
        if item.parent and (marker := item.get_closest_marker(_MARKER)):
            items[place] = _BudgetedTest.from_parent(item.parent, test=item, marker=marker)


class _ResultWriter:
    """In the dry run, passes on how the test went."""

    def __init__(self, path: str) -> None:
        self._path = path

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        outcome, text = str(report.outcome), report.longreprtext
        if report.skipped and hasattr(report, "wasxfail"):
            outcome, text = "xfailed", report.wasxfail
        elif report.failed and text.startswith(("[XPASS(strict)]", "Unexpected success")):
            outcome = "had_to_fail"
        elif hasattr(report, "wasxfail"):
            outcome, text = "may_fail", report.wasxfail
        elif isinstance(report.longrepr, tuple):
            text = report.longrepr[2].removeprefix("Skipped: ")
        if report.when == "call" or not report.passed:
            with open(self._path, "a") as file:
                print(json.dumps([outcome, text]), file=file)


class _BudgetedTest(pytest.Item):
    """Stands in for a marked test. Its fixtures and conditions are used only where the GPU is."""

    def __init__(self, *, test: pytest.Item, marker: pytest.Mark, **keywords: Any) -> None:
        super().__init__(name=test.name, nodeid=test.nodeid, **keywords)
        self._test, self._marker = test, marker

    def iter_markers_with_node(self, name: str | None = None) -> Iterator[Any]:
        found = self._test.iter_markers_with_node(name)
        # A test with no parameters must not pass for one that has kept its budget.
        ignored = ("skipif", "xfail", "skip") if self._has_no_parameters() else ("skipif", "xfail")
        return (it for it in found if it[1].name not in ignored)

    def _has_no_parameters(self) -> bool:
        reasons = (it.kwargs.get("reason", "") for it in self._test.iter_markers("skip"))
        return any(it.startswith("got empty parameter set") for it in reasons)

    def reportinfo(self) -> tuple[os.PathLike[str] | str, int | None, str]:
        return self._test.reportinfo()

    def runtest(self) -> None:
        try:
            return self._check(*self._marker.args, **self._marker.kwargs)
        except (TypeError, ValueError) as error:
            problem = f"{_MARKER}: {error}"
        pytest.fail(problem, pytrace=False)

    def _check(
        self,
        max_peak: int | str | None = None,
        *,
        max_reserved: int | str | None = None,
        gpu: str | None = None,
        **options: Any,
    ) -> None:
        from memgauge import _arguments

        limits = {"max_peak": max_peak, "max_reserved": max_reserved}
        if all(_arguments.optional_size(*limit) is None for limit in limits.items()):
            raise TypeError(f'a size is needed, as in {_MARKER}("2GiB")')
        if self._has_no_parameters():
            raise ValueError(_SAME_PARAMETERS)
        gpu = gpu or (None if "like" in options else "h100")
        trace, problem, outcomes = self._dry_run({"gpu": gpu, **options})
        if "failed" in outcomes:
            ran_out = trace and any(device.ooms for device in trace.devices)
            pytest.fail(f"{outcomes['failed']}\n\n{trace if ran_out else ''}", pytrace=False)
        if "xfailed" in outcomes:
            pytest.xfail(outcomes["xfailed"])
        if "skipped" in outcomes:
            pytest.skip(outcomes["skipped"])
        if not outcomes:
            raise ValueError(_SAME_PARAMETERS if "ERROR: not found" in problem else problem)
        if not trace:
            raise ValueError("the test put nothing on the simulated GPU")
        checks = trace.check(max_peak=max_peak, max_reserved=max_reserved).checks
        # pytest's own exit code is among the checks, and is 1 if the test had to fail.
        is_expected = "had_to_fail" in outcomes
        missed = [
            it.message
            for it in checks
            if not it.passed and not (is_expected and it.name == "completed")
        ]
        if missed and (is_expected or "may_fail" in outcomes):
            pytest.xfail(" ".join(missed))
        if missed:
            pytest.fail(f"{' '.join(missed)}\n\n{trace.peak()}", pytrace=False)
        if is_expected:
            pytest.fail(outcomes["had_to_fail"], pytrace=False)

    def _dry_run(self, options: dict[str, Any]) -> tuple[Trace | None, str, dict[str, str]]:
        """Returns the trace, why there may be none, and the text of each of the test's outcomes."""
        from memgauge._fit import DryRunError, dry_run

        trace, problem = None, "the test did not run to its end on the simulated GPU"
        with tempfile.NamedTemporaryFile("r", prefix="memgauge-") as results:
            try:
                command = self._command(results.name)
                trace = dry_run(command, steps=_ALL_STEPS, allow_write=[results.name], **options)
            except DryRunError as error:
                problem = str(error)
            return trace, problem, dict(map(json.loads, results))

    def _command(self, results: str) -> list[str]:
        config, (_, separator, name) = self.config, self.nodeid.partition("::")
        words = [f"{_RESULTS}={results}", f"--rootdir={config.rootpath}", "--color=no"]
        words += [f"--config-file={config.inipath}"] if config.inipath else []
        words += ["--numprocesses=0"] if config.pluginmanager.hasplugin("xdist") else []
        # The test has been selected already, and the configured selection might leave it out.
        words += ["-m", "", "-k", ""]
        return [sys.executable, "-m", "pytest", *words, f"{self.path}{separator}{name}"]
