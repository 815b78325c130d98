"""The heats of `treesearch bench`, and its targets. pytest-benchmark times whole rounds; our table has the parts."""

import pytest
from rich.console import Console

from treesearch.benchmark.harness import Harness
from treesearch.benchmark.report import BenchmarkReport
from treesearch.benchmark.scenarios import HEATS
from treesearch.benchmark.targets import TARGETS
from treesearch.settings import Settings


@pytest.fixture(scope="module")
def lab():
    with Harness(Settings(), quick=False) as lab:
        yield lab


@pytest.fixture(scope="module")
def report(lab, results, pytestconfig):
    yield (report := BenchmarkReport(lab))
    report.save(results)
    with pytestconfig.pluginmanager.getplugin("capturemanager").global_and_fixture_disabled():
        report.show(Console(width=120))


@pytest.mark.parametrize("name", HEATS)
def test_heat(benchmark, lab, report, name):
    heat = HEATS[name](lab)
    benchmark.pedantic(lambda: report.add(heat.round()), rounds=heat.rounds)
    benchmark.extra_info.update({contender: report.percentiles(contender) for contender in heat.contenders})


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.title)
def test_target(report, target):
    ratio = target.ratio(report.samples)
    if ratio is None:
        pytest.skip("not measured")
    assert target.met(ratio), f"{ratio:.2f}, where the goal is {target.goal}"
