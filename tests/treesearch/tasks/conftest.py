import pytest

from treesearch import Task

REWARD = "/logs/verifier/reward.txt"
FILES = {
    "instruction.md": "Make the file /done.\n",
    "tests/test.sh": f"#!/bin/bash\n[[ -e /done ]] && echo 1 > {REWARD} || echo 0 > {REWARD}\n",
    "solution/solve.sh": "#!/bin/bash\ntouch /done\n",
}


@pytest.fixture
def write(tmp_path):
    """Writes a task that differs from a plain one by these files. None leaves a file out."""

    def write(files=(), name="task", toml=""):
        for path, text in (FILES | {"task.toml": toml} | dict(files)).items():
            if text is not None:
                (tmp_path / name / path).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / name / path).write_text(text)
        return tmp_path / name

    return write


@pytest.fixture
def graded_by(write, client):
    """A task on `base` whose test.sh is this script, and a tree of it."""

    def graded_by(script, files=(), **options):
        task = Task(write({"tests/test.sh": script} | dict(files), **options), template="base")
        return task, task.tree(client)

    return graded_by
