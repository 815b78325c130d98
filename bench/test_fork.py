"""The scenarios and targets of `treesearch bench`. pytest-benchmark times whole rounds; our table has the parts."""

import pytest
from rich.console import Console

from treesearch.benchmark.harness import Harness
from treesearch.benchmark.report import TARGETS, BenchmarkReport
from treesearch.benchmark.scenarios import SCENARIOS
from treesearch.settings import Settings


@pytest.fixture(scope="module")
def harness():
    with Harness(Settings(), quick=False) as harness:
        yield harness


@pytest.fixture(scope="module")
def report(harness, results, pytestconfig):
    yield (report := BenchmarkReport(harness))
    report.save(results)
    with pytestconfig.pluginmanager.getplugin("capturemanager").global_and_fixture_disabled():
        report.show(Console(width=120))


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(benchmark, harness, report, name):
    scenario = SCENARIOS[name](harness)
    benchmark.pedantic(lambda: report.add(scenario.round()), rounds=scenario.rounds)
    benchmark.extra_info.update({contender: report.percentiles(contender) for contender in scenario.contenders})


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.title)
def test_target(report, target):
    ratio = target.ratio(report.samples)
    if ratio is None:
        pytest.skip("not measured")
    assert target.met(ratio), f"{ratio:.2f}, where the goal is {target.goal}"
