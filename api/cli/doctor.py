"""treesearch setup, treesearch doctor"""

import json
import platform
import sys
from typing import Annotated

import typer
from pydantic_core import to_jsonable_python
from rich.console import Console

from api.cli.output import Accelerator, DataDir, Firecracker, Kernel, Monitor, show
from treesearch.display import plain
from treesearch.doctor.findings import Finding

commands = typer.Typer()


@commands.command()
def setup(
    monitor: Monitor = None, accelerator: Accelerator = None, kernel: Kernel = None, firecracker: Firecracker = None
) -> None:
    """Build the guest and choose a monitor now, which the first server would otherwise do."""
    from api.config import load_settings
    from treesearch.doctor.runner import set_up

    settings = load_settings(monitor=monitor, accelerator=accelerator, kernel=kernel, firecracker=firecracker)
    set_up(settings, _progress)


@commands.command()
def doctor(
    deep: Annotated[
        bool,
        typer.Option("--deep", help="Also check the verbs, clocks, isolation and speed, and print a report for a bug."),
    ] = False,
    network: Annotated[bool, typer.Option("--network", help="Also check that guests can have a network.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    data_dir: DataDir = None,
    monitor: Monitor = None,
    accelerator: Accelerator = None,
    kernel: Kernel = None,
    firecracker: Firecracker = None,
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

        settings = load_settings(
            data_dir=data_dir,
            monitor=monitor,
            accelerator=accelerator,
            kernel=kernel,
            firecracker=firecracker,
            network=network or None,
        )
        runner = CheckRunner(settings, _progress)
        findings = list(runner.findings(deep))
        report = DoctorReport.of(settings, runner.choice, findings) if deep else None
    if as_json:
        print(json.dumps(to_jsonable_python(report or findings), indent=2))
    elif report:
        print(report.markdown())
    else:
        show(findings, ["check", "status", "detail", "fix"], [(f.check, f.status, f.detail, f.fix) for f in findings])
    if any(finding.status == "failed" for finding in findings):
        raise typer.Exit(1)


def _progress(line: str) -> None:
    Console(stderr=True).print(plain(line))
