import ast

import pytest

from treesearch import InvalidRequest
from treesearch.demo import inputs
from treesearch.demo.judge import as_json, likeness
from treesearch.demo.mutations import mutations

PROGRAM, CASES = 'def greet(n):\n    return "é" * n\n', '[[1], "é"]\n\n[[0], ""]\n'


def load(folder, program=PROGRAM, cases=CASES, name="greet.py", **saved):
    (folder / name).write_text(program, **saved)
    (folder / "cases.jsonl").write_text(cases, **saved)
    return inputs.load(folder / name, folder / "cases.jsonl")


def mutants(source, omissions=False):
    data = source.encode()
    edits = mutations(source, "f", omissions)
    return [(data[:begin] + text.encode() + data[end:]).decode() for begin, end, text in edits]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_read_the_same_however_they_were_saved(tmp_path, encoding, newline):
    problem = load(tmp_path, name="Greet.PY", encoding=encoding, newline=newline)
    assert (problem.function, problem.source, problem.cases) == ("greet", PROGRAM, {1: [[1], "é"], 3: [[0], ""]})


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"program": "def greet(n):\n    return (\n"}, "greet.py line 2 is not valid Python"),
        ({"program": "def a(): pass\ndef b(): pass"}, r"no function greet \(it has a, b\)"),
        ({"program": "#" * 70_000}, "limit of 64 KiB"),
        ({"cases": "[[1], 2]\n[[1], None]"}, "line 2 is not JSON"),
        ({"cases": "[[1], 2]\n\n[1, 2]"}, "line 3 is not a case"),
        ({"cases": "[" * 100_000}, "line 1 is not JSON"),
        ({"cases": "\n"}, "has no cases"),
        ({"encoding": "latin-1"}, "save it as UTF-8"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, files, message):
    with pytest.raises(InvalidRequest, match=message):
        load(tmp_path, **files)


@pytest.mark.parametrize(
    ("wrong", "right"),
    [
        ("a ^= a - 1", "a &= a - 1"),
        ("return f(a % b, b)", "return f(b, a % b)"),
        ("return 'é', a * b  # why", "return 'é', a * (b + 1)  # why"),
        ("return any(x < b for x in a)", "return all(x < b for x in a)"),
        ("return a[len(b)]", "return a[len(b) - 1]"),
        ("yield f(a)", "yield a"),
        ("return 0 ** a", "return (-1) ** a"),
    ],
)
def test_common_slips_are_one_mutation_away(wrong, right):
    assert f"def f(a, b):\n    {right}\n" in mutants(f"def f(a, b):\n    {wrong}\n")


@pytest.mark.parametrize(
    ("wrong", "right"),
    [
        ("return []", "return [a]"),
        ("return True", "return b == 0"),
        ("return f(a, b)", "return f(a[1:], b)"),
        ("return f(a, b)", "return f(a, b - a)"),
        ("a = b + 1", "a = max(a, b + 1)"),
        ("if len({a}) == 0: pass", "if len({a}) <= 1: pass"),
        ("if a < 0: pass", "if not b or a < 0: pass"),
        ("while b: a.append(b.pop())", "while b: a.append(b.pop())\n    a.append(b)"),
    ],
)
def test_common_omissions_are_one_mutation_away(wrong, right):
    assert f"def f(a, b):\n    {right}\n" in mutants(f"def f(a, b):\n    {wrong}\n", omissions=True)


@pytest.mark.parametrize("omissions", [False, True])
def test_mutants_are_python_and_reach_only_code_that_is_used(omissions):
    source = inputs.sample().source + "def f(a: int):\n    return f'{a}', free_slots(*a, k=[x for x in a])\n"
    found = mutants(source + "def unused(): return 1\n", omissions)
    assert len(found) > 200 and all(ast.parse(each) and each.endswith("return 1\n") for each in found)


@pytest.mark.parametrize(
    ("value", "expected", "passes"),
    [
        (((1, 2), range(2)), [[1, 2], [0, 1]], True),
        ({1: (0.1 + 0.2,)}, {"1": [0.3]}, True),
        ({(2, 1), (1, 2)}, [[2, 1], [1, 2]], True),
        (float("nan"), float("nan"), True),
        (iter(int, 1), [0, 0], False),
        (10**20, 10**20 + 1, False),
        (0.31, 0.3, False),
        (["a"], "a", False),
        ([], {}, False),
        (None, [], False),
    ],
)
def test_results_are_compared_as_json(value, expected, passes):
    assert (likeness(as_json(value, expected), expected) == 1) == passes
