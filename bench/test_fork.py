"""The scenarios and targets of `treesearch bench`. pytest-benchmark times whole rounds; our table has the parts."""

import warnings

import pytest

from treesearch.benchmark.harness import Harness
from treesearch.benchmark.report import BenchmarkReport
from treesearch.benchmark.scenarios import SCENARIOS
from treesearch.benchmark.targets import TARGETS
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
        print(f"\n{report.markdown()}")


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(benchmark, harness, report, name):
    scenario = SCENARIOS[name](harness)
    if not scenario.contenders:
        pytest.skip("; ".join(sorted(harness.notes)))
    benchmark.pedantic(lambda: report.add(scenario.round()), rounds=scenario.rounds)
    benchmark.extra_info.update({contender: report.percentiles(contender) for contender in scenario.contenders})


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.title)
def test_target(report, target):
    figure = report.figures().get(target)
    if figure is None:
        pytest.skip("not measured, or not for this host")
    verdict, said = target.verdict(figure), f"{figure:.2f}, where the goal is {target.goal}"
    assert verdict != "missed", said
    if verdict == "known miss":
        pytest.xfail(said)
    if verdict != "met":
        warnings.warn(f"{target.title} is {verdict}: {said}", stacklevel=1)
