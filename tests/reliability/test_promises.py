import re
from pathlib import Path

TESTS = Path(__file__).parents[1]


def test_every_promise_in_the_manual_names_tests_that_exist():
    rows = re.findall(r"^\| (?!Promise).* \| (.*) \|$", (TESTS.parent / "docs/reliability.md").read_text(), re.M)
    assert rows
    for cited in (each.replace("`", "").split() for row in rows for each in row.split(", ")):
        names = " ".join(re.findall(r"def (test_\w+)", (TESTS / cited[0]).read_text()))
        assert all(word in names for word in cited[1:]), cited
