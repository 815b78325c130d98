"""Turns InterCode-ALFA, read from its wheel, into Harbor tasks. Its scripts run only in guests with no network."""

import argparse
import json
import re
import shutil
import sys
import tempfile
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from zipfile import ZipFile, is_zipfile

from grade import lines

import treesearch

GRADER = Path(__file__).with_name("grade.py").read_text()
TEST = "#!/bin/bash\nreward=$(python3 -IS /tests/grade.py) && echo $reward > /logs/verifier/reward.txt\n"
CONFIG = """version = "1.0"

[metadata]
source = "InterCode-ALFA, copyright 2025 MIT-ALFA, under the MIT licence"
difficulty = "{difficulty}"

[environment]
cpus = 1
memory_mb = 512
network_mode = "no-network"
"""
MISSTATED = {38, 67, 100, 150, 182, 190, 253}
"""Both references do something other than what is asked, so a right answer would get 0. The list is model-labelled."""


class Unsound(Exception):
    """Why a task cannot be graded."""


@dataclass
class Problem:
    number: int
    file_system: int
    query: str
    gold: str
    gold2: str
    difficulty: int


def problems(wheel: ZipFile) -> Iterator[Problem]:
    """Numbered as InterCode-ALFA numbers them."""
    sets = {n: json.loads(wheel.read(f"icalfa/assets/datasets/nl2bash_fs_{n}.json")) for n in range(1, 6)}
    for number, (file_system, row) in enumerate((n, row) for n in sets for row in sets[n]):
        yield Problem(number, file_system, **row)


def write_environment(wheel: ZipFile, file_system: int, folder: Path) -> None:
    """The original's files and variables, on `base` in place of its Ubuntu or Alpine."""
    script = f"setup_nl2b_fs_{file_system}.sh"
    original = wheel.read(f"icalfa/assets/docker/nl2bash{file_system}.Dockerfile").decode()
    steps = ["FROM base", f"COPY --chmod=755 {script} /", "WORKDIR /", f"RUN bash /{script}"]
    folder.mkdir()
    (folder / script).write_bytes(wheel.read(f"icalfa/assets/docker/{script}"))
    (folder / "Dockerfile").write_text("\n".join([*steps, *re.findall(r"(?m)^ENV .*", original), ""]))


def run(node: treesearch.Node, command: str) -> treesearch.Node:
    [child] = node.expand([["bash", "-c", command]], bashrc=True, timeout=60)
    return child


def files(node: treesearch.Node, varying: Sequence[str] = ()) -> dict:
    listed = node.grade(["python3", "-IS", "-c", GRADER, "--files", *varying], record=False).observation
    return json.loads(listed.stdout)


class Environment:
    """One file system, built twice. The second build is a machine of another size."""

    def __init__(self, client: treesearch.Client, folder: Path, cleanup: ExitStack) -> None:
        def root(memory_mib: int, no_cache: bool) -> treesearch.Node:
            name = f"alfa-{uuid.uuid4().hex}"
            client.build(folder, name, vcpus=1, memory_mib=memory_mib, network=False, no_cache=no_cache)
            cleanup.callback(client.delete_template, name)
            tree = client.tree(template=name, network=False, runtime="vm")  # On gVisor, `date -s` fails.
            cleanup.callback(tree.delete)
            return tree.root

        self.folder, self.root, self.rebuilt = folder, root(512, no_cache=False), root(576, no_cache=True)
        first, second = files(self.root), files(self.rebuilt)
        self.varying = sorted(path for path in first if first[path] != second[path])  # Archives hold times.
        self.untouched = files(self.root, self.varying)

    def expected(self, problem: Problem) -> dict:
        """What both references leave behind, and what they print if they change nothing."""
        ordered = "sort" in problem.gold or not re.search(r"\bfind\b|\bgrep -\w*r", problem.gold)

        def result(root: treesearch.Node, command: str) -> dict:
            seen = (node := run(root, command)).observation
            if "command not found" in seen.stderr:
                raise Unsound("a reference needs a missing program")
            if seen.exit_code or seen.timed_out:
                raise Unsound("a reference fails")
            if (left := files(node, self.varying)) != self.untouched:
                return {"files": left, "output": None}
            if seen.stderr:
                raise Unsound("a reference fails")
            if seen.stdout.strip() in ("", "0"):
                raise Unsound("doing nothing, or counting nothing, passes")
            return {"files": left, "output": lines(seen.stdout, ordered)}

        if problem.number in MISSTATED:
            raise Unsound("the references do not do what it asks")
        expected = result(self.root, problem.gold)
        if problem.gold2 != problem.gold and result(self.root, problem.gold2) != expected:
            raise Unsound("the references disagree")
        # Forks of one snapshot agree even on the time, so they cannot show this.
        try:
            again = result(self.rebuilt, f"date -s '+400 days +7 hours' > /dev/null; {problem.gold}")
        except Unsound:
            again = None
        if again != expected:
            raise Unsound("the result changes with the machine or the clock")
        return expected | {"ordered": ordered, "varying": self.varying}


def write_task(folder: Path, problem: Problem, environment: Path, expected: dict) -> None:
    shutil.copytree(environment, folder / "environment")
    for name, text in {
        "task.toml": CONFIG.format(difficulty=("easy", "medium", "hard")[problem.difficulty]),
        "solution/solve.sh": f"#!/bin/bash\n{problem.gold}\n",
        "tests/test.sh": TEST,
        "tests/grade.py": GRADER,
        "tests/expected.json": json.dumps(expected),
        "instruction.md": f"{problem.query}\n",
    }.items():
        (path := folder / name).parent.mkdir(exist_ok=True)
        path.write_text(text)
        path.chmod(0o755 if name.endswith(".sh") else 0o644)


def convert(wheel: ZipFile, output: Path, chosen: list[Problem], count: int | None) -> Counter[str]:
    tally, environments = Counter[str](), dict[int, Environment]()
    with treesearch.Client() as client, tempfile.TemporaryDirectory() as scratch, ExitStack() as cleanup:
        for problem in chosen:
            if problem.file_system not in environments:
                print(f"Building file system {problem.file_system}", file=sys.stderr)
                write_environment(wheel, problem.file_system, folder := Path(scratch, str(problem.file_system)))
                environments[problem.file_system] = Environment(client, folder, cleanup)
            environment, name, verdict = environments[problem.file_system], f"alfa-{problem.number:03}", "kept"
            try:
                write_task(output / name, problem, environment.folder, environment.expected(problem))
            except Unsound as reason:
                verdict = f"dropped: {reason}"
            print(name, verdict, file=sys.stderr)
            tally[verdict] += 1
            if tally["kept"] == count:
                break
    notice = next(name for name in wheel.namelist() if name.endswith("/LICENSE.txt"))
    output.mkdir(parents=True, exist_ok=True)
    (output / "LICENSE.txt").write_bytes(wheel.read(notice))
    return tally


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path, help="from `pip download --no-deps --only-binary :all: icalfa==0.3.6`")
    parser.add_argument("output", type=Path, help="a new folder for the tasks")
    parser.add_argument("--count", type=int, help="stop at this many sound tasks; the easiest are tried first")
    parser.add_argument("--only", type=int, nargs="+", metavar="NUMBER", help="try only these, of 0 to 299")
    given = parser.parse_args()
    if not is_zipfile(given.wheel) or "icalfa/__init__.py" not in ZipFile(given.wheel).namelist():
        parser.error(f"{given.wheel} is not icalfa's wheel; --help says how to get it")
    if given.output.exists():
        parser.error(f"{given.output} exists; name a new folder")
    if given.count is not None and given.count < 1:
        parser.error("--count must be at least 1")
    with ZipFile(given.wheel) as wheel:
        chosen = [problem for problem in problems(wheel) if not given.only or problem.number in given.only]
        if unknown := set(given.only or ()) - {problem.number for problem in chosen}:
            parser.error(f"there is no task {min(unknown)}; they are numbered from 0 to 299")
        try:
            tally = convert(wheel, given.output, sorted(chosen, key=lambda problem: problem.difficulty), given.count)
        except treesearch.TreesearchError as error:
            sys.exit(str(error))
    for verdict, number in tally.most_common():
        print(f"{number:3} {verdict}")


if __name__ == "__main__":
    main()
