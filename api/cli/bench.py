"""treesearch bench"""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from api.cli.options import Commands, VmOptions
from api.cli.output import note, stderr
from treesearch import InvalidRequest

commands = Commands()


@commands.command()
def bench(
    vm: VmOptions,
    only: Annotated[list[str] | None, typer.Option(help="Run just this scenario. May be repeated.")] = None,
    quick: Annotated[bool, typer.Option("--quick", help="A tenth of the samples, and smaller trees.")] = False,
    output: Annotated[Path, typer.Option(help="A folder for the JSON and the plots.")] = Path("treesearch-bench"),
) -> None:
    """Measure forks on this host, beside the bare monitor, gVisor, full snapshots and replay."""
    from api.config import load_settings
    from treesearch.benchmark.harness import Harness
    from treesearch.benchmark.report import BenchmarkReport
    from treesearch.benchmark.scenarios import SCENARIOS

    if unknown := set(only or ()) - SCENARIOS.keys():
        raise InvalidRequest(f"there is no scenario {unknown.pop()!r}; there are: {', '.join(SCENARIOS)}")
    with Harness(load_settings(**asdict(vm)), quick) as harness:
        report = BenchmarkReport(harness)
        for name in only or SCENARIOS:
            note(f"Measuring {name}")
            with stderr.status("Setting up") as status:
                scenario = SCENARIOS[name](harness)
                for number in range(scenario.rounds):
                    status.update(f"Round {number + 1} of {scenario.rounds}")
                    report.add(scenario.round())
    report.save(output)
    report.show(Console(width=120))
    note(f"Every sample is in {output}")
