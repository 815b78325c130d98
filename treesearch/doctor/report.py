"""The report of `doctor --deep`. It is meant to be published, so it says nothing of who made it or where."""

import os
import platform
import pwd
import re
import socket
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

from treesearch.display import plain, size
from treesearch.doctor.findings import Finding
from treesearch.settings import Settings
from vmm import bootimage, x86
from vmm.probe.choice import Choice

_ORDINARY_WORDS = {"root", "user", "guest", "host", "server", "node", "sandbox", "localhost", "treesearch", "kvm"}
"""As names these give nobody away, and without them the findings could not be read."""
_SECRET_VARIABLE = re.compile("KEY|TOKEN|SECRET|PASSWORD", re.IGNORECASE)


@dataclass
class DoctorReport:
    system: dict[str, str]
    checks: list[Finding]

    @classmethod
    def of(cls, settings: Settings, choice: Choice | None, findings: list[Finding]) -> "DoctorReport":
        system = {name: redacted(value, settings) for name, value in _system(settings, choice).items()}
        checks = [
            replace(each, detail=redacted(each.detail, settings), fix=each.fix and redacted(each.fix, settings))
            for each in findings
        ]
        return cls(system, checks)

    def markdown(self) -> str:
        """One fenced block, so that nothing which a guest or an error said is read as markup."""
        lines = [f"{name + ':':<16}{value}" for name, value in self.system.items()] + [""]
        width = max(len(finding.check) for finding in self.checks)
        for finding in self.checks:
            first, *rest = [*finding.detail.splitlines(), *([f"Fix: {finding.fix}"] if finding.fix else [])] or [""]
            status = finding.status.upper() if finding.status == "failed" else finding.status
            lines += [f"{status:<8}{finding.check:<{width}}  {first}", *(" " * (width + 10) + line for line in rest)]
        counts = Counter(finding.status for finding in self.checks)
        summary = f"{counts['failed']} failed, {counts['warning']} with a warning, {counts['ok']} ok"
        # Every line that others had a hand in is indented or prefixed, so none can close the fence.
        body = plain("\n".join(lines)).plain
        return f"`treesearch doctor --deep`: {summary}\n\n```text\n{body}\n```"


def redacted(text: str, settings: Settings) -> str:
    secrets = [value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name)]
    secrets += [key.get_secret_value() for key in (settings.api_key, settings.read_only_keys) if key]
    for secret in (part.strip() for each in secrets for part in each.split(",")):
        text = text.replace(secret, "<key>") if len(secret) >= 8 else text
    text = re.sub(r"e2b_[0-9a-f]{40}", "<key>", text)
    text = re.sub(r"(?<=://)(?!github\.com/)[^/\s]+", "<host>", text)
    labels = {settings.data_dir: "<data>", bootimage.cache_dir(): "<cache>", Path(os.path.expanduser("~")): "~"}
    for path, label in sorted(labels.items(), key=lambda item: -len(item[0].parts)):
        for spelling in {str(path), str(path.resolve())} - {"/"}:
            text = re.sub(rf"(?<![\w/.>~-]){re.escape(spelling)}(?![\w-])", label, text)
    text = re.sub(r"(/var)?/home/[^/\s]+", "~", text)
    for name, label in _names().items():
        if name and name not in _ORDINARY_WORDS:
            text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", label, text)
    return text


def _names() -> dict[str, str]:
    users = [os.environ.get(variable, "") for variable in ("USER", "LOGNAME", "SUDO_USER")]
    with suppress(KeyError):
        users.append(pwd.getpwuid(os.getuid()).pw_name)
    host = socket.gethostname()
    return dict.fromkeys((host, host.partition(".")[0]), "<host>") | dict.fromkeys(users, "<user>")


def _system(settings: Settings, choice: Choice | None) -> dict[str, str]:
    distribution = "unknown"
    with suppress(OSError):
        distribution = platform.freedesktop_os_release()["PRETTY_NAME"]
    virtual = " hypervisor" in Path("/proc/cpuinfo").read_text()
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    facts = {
        "treesearch": version("treesearch"),
        "python": platform.python_version(),
        "distribution": distribution,
        "kernel": platform.release(),
        "cpu": f"{x86.host_cpu()}, {len(os.sched_getaffinity(0))} cores{', in a VM' * virtual}",
        "load": f"{os.getloadavg()[0]:.1f}",
        "memory": size(memory),
        "cgroups": "v2" if Path("/sys/fs/cgroup/cgroup.controllers").exists() else "v1",
        "run by": "an ordinary user" if os.geteuid() else "root",
        "asked for": f"runtime {settings.runtime}, monitor {settings.monitor}, accelerator {settings.accelerator}",
    }
    if not choice:
        return facts | {"monitor": "none"}
    return facts | {
        "monitor": f"{choice.candidate.monitor} {choice.monitor.compatibility.version}",
        "accelerator": choice.candidate.accelerator,
        "disk transport": choice.monitor.disk_transport,
        "guest kernel": "the user's own" if settings.kernel else "the default",
    }
