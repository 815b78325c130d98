"""treesearch setup, doctor and bench, which try guests on this host and need no running server."""

import platform
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from api.cli.options import Commands, DataDir, VmOptions
from api.cli.output import note, print_json, show, stderr
from treesearch.doctor.findings import Finding

commands = Commands()


@commands.command()
def setup(vm: VmOptions) -> None:
    """Build the guest and choose a monitor now, which the first server would otherwise do."""
    from api.config import load_settings
    from treesearch.doctor.runner import set_up

    set_up(load_settings(**asdict(vm)), note)


@commands.command()
def doctor(
    vm: VmOptions,
    deep: Annotated[
        bool,
        typer.Option("--deep", help="Also check the verbs, clocks, isolation and speed, and print a report for a bug."),
    ] = False,
    network: Annotated[bool, typer.Option("--network", help="Also check that guests can have a network.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    data_dir: DataDir = None,
) -> None:
    """Check that this host can run a server. Each failed check names its fix."""
    report = None
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        fix = "Run the server on x86-64 Linux. The SDK and the client commands work here."
        findings = [Finding("system", "failed", f"{sys.platform} on {platform.machine()}", fix)]
    else:
        from api.config import load_settings
        from treesearch.doctor.report import DoctorReport
        from treesearch.doctor.runner import CheckRunner

        settings = load_settings(data_dir=data_dir, network=network or None, **asdict(vm))
        runner = CheckRunner(settings, note)
        findings = list(runner.findings(deep))
        report = DoctorReport.of(settings, runner.choice, findings) if deep else None
    if as_json:
        print_json(report or findings)
    elif report:
        print(report.markdown())
    else:
        show(findings, ["check", "status", "detail", "fix"], [(f.check, f.status, f.detail, f.fix) for f in findings])
    if any(finding.status == "failed" for finding in findings):
        raise typer.Exit(1)


@commands.command()
def bench(
    vm: VmOptions,
    only: Annotated[
        list[str] | None,
        typer.Option(help="Run just this scenario, or `real_steps` for all of those. May be repeated."),
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="A tenth of the samples, and smaller trees.")] = False,
    output: Annotated[Path, typer.Option(help="A folder for the tables, the JSON and the plots.")] = Path(
        "treesearch-bench"
    ),
) -> None:
    """Measure real steps and forks here, beside plain runsc and the bare host. It exits 1 on a regression."""
    from api.config import load_settings
    from treesearch.benchmark.harness import Harness
    from treesearch.benchmark.report import BenchmarkReport
    from treesearch.benchmark.scenarios import SCENARIOS, chosen

    names = chosen(only or ())
    with Harness(load_settings(**asdict(vm)), quick, note) as harness:
        report = BenchmarkReport(harness)
        for position, name in enumerate(names, 1):
            note(f"Measuring {name} ({position} of {len(names)})")
            with stderr.status("Setting up") as status:
                scenario = SCENARIOS[name](harness)
                for number in range(1, scenario.rounds + 1):
                    turn = f"Round {number} of {scenario.rounds}"
                    report.add(scenario.round(lambda contender: status.update(f"{turn}: {contender}")))  # noqa: B023
    report.save(output)
    print(report.markdown())
    note(f"Every sample is in {output}")
    if report.regressions():
        raise typer.Exit(1)
