"""The code interpreter, through the unmodified SDK."""

import asyncio
from base64 import b64decode

import e2b
import httpx
import pytest
from e2b_code_interpreter import AsyncSandbox, Context, Sandbox


@pytest.fixture(scope="module")
def box(_e2b_environment):
    with Sandbox.create("base", timeout=3600, envs={"EVERYWHERE": "yes"}) as box:
        yield box


def test_cells_share_variables_and_give_their_last_value(box):
    first = box.run_code("x = 20")
    assert (first.results, first.error) == ([], None)
    second = box.run_code("\ufeffdef f():\r\n    return x + 1\r\nf() * 2\r\n")
    assert (second.text, second.execution_count) == ("42", first.execution_count + 1)
    assert box.run_code("_ + 1").text == "43"
    assert box.run_code("x;").results == box.run_code("").results == []
    assert box.run_code("import pickle; pickle.loads(pickle.dumps(f))()").text == "21"
    assert box.run_code("import asyncio; await asyncio.sleep(0, 'awaited')").text == "awaited"
    assert box.commands.list() == []


def test_output_is_streamed_from_subprocesses_too(box):
    seen = []
    code = "import os, sys\nprint('☃\\u2028')\nprint('b', end='', file=sys.stderr)\n!echo c\nprint('d' * 300_000)"
    logs = box.run_code(code, on_stdout=seen.append, on_stderr=seen.append).logs
    assert ("".join(logs.stdout), logs.stderr) == (f"☃\u2028\nc\n{'d' * 300_000}\n", ["b"])
    assert [message.line for message in seen if not message.error] == logs.stdout


def test_variables_for_one_cell_last_for_that_cell(box):
    code = "import os; os.getenv('EVERYWHERE'), os.getenv('ONCE'), os.getcwd()"
    assert box.run_code(code, envs={"ONCE": "1", "EVERYWHERE": "no"}).text == "('no', '1', '/home/user')"
    assert box.run_code(code).text == "('yes', None, '/home/user')"


def test_errors_are_results_and_keep_the_context(box):
    seen = []
    error = box.run_code("kept = 1\nkept / 0", on_error=seen.append).error
    assert (error.name, error.value, seen) == ("ZeroDivisionError", "division by zero", [error])
    assert "kept / 0" in error.traceback and "cells.py" not in error.traceback
    for code, name in (("def (", "SyntaxError"), ("raise SystemExit(2)", "SystemExit"), ("input()", "EOFError")):
        assert box.run_code(code).error.name == name
    assert box.run_code("kept").text == "1"


def test_rich_results(box):
    seen = []
    code = """
class Rich:
    def _repr_html_(self): return "<b>hi</b>"
    def _repr_png_(self): return b"\\x89PNG", {"width": 1}
    def _repr_latex_(self): raise ValueError
    def _repr_mimebundle_(self, include, exclude): return {"text/plain": "rich", "application/x-mine": [1]}
display(Rich())
{"a": [1, float("nan")]}
"""
    rich, main = box.run_code(code, on_result=seen.append).results
    assert (rich.text, rich.html, b64decode(rich.png), rich.latex) == ("rich", "<b>hi</b>", b"\x89PNG", None)
    assert (rich.extra, rich.is_main_result) == ({"application/x-mine": [1]}, False)
    assert (main.json, main.is_main_result, seen) == ({"a": [1, None]}, True, [rich, main])


def test_a_timeout_interrupts_the_cell_and_a_crash_restarts_the_context(box):
    box.run_code("spins = 0")
    with pytest.raises(e2b.TimeoutException):
        box.run_code("while True: spins += 1", timeout=2)
    assert box.run_code("spins >= 0").text == "True"
    crashed = box.run_code("import os; print('last words'); os._exit(7)")
    assert (crashed.logs.stdout, crashed.error.name) == (["last words\n"], "ContextRestarted")
    assert box.run_code("spins").error.name == "NameError"


def test_contexts_are_separate_and_can_be_restarted_and_removed(box):
    context = box.create_code_context(cwd="/tmp")
    assert (context.language, context.cwd) == ("python", "/tmp")
    assert box.run_code("import os; mine = os.getcwd(); mine", context=context).text == "/tmp"
    assert box.run_code("mine").error.name == "NameError"
    assert {context.id, "python"} <= {each.id for each in box.list_code_contexts()}
    box.restart_code_context(context)
    assert box.run_code("mine", context=context).error.name == "NameError"
    box.remove_code_context(context)
    assert context.id not in [each.id for each in box.list_code_contexts()]
    for call in (box.restart_code_context, box.remove_code_context, lambda gone: box.run_code("1", context=gone)):
        for gone in (context, Context("no such", "python", "/")):
            with pytest.raises(e2b.NotFoundException):
                call(gone)
    with pytest.raises(e2b.SandboxException, match="python and bash"):
        box.run_code("1", language="cobol")
    with pytest.raises(e2b.SandboxException, match="/nowhere"):
        box.create_code_context(cwd="/nowhere")


def test_a_new_context_leaves_the_archive_of_an_older_kernel_alone(box):
    first_release = "/dev/shm/.treesearch-kernel.zip"
    box.files.write(first_release, "still imported from")
    box.remove_code_context(box.create_code_context())
    assert box.files.read(first_release) == "still imported from"


def test_bash_keeps_its_state(box):
    def bash(code, **options):
        return box.run_code(code, language="bash", **options)

    bash("cd /etc; word=kept; say() { echo $word $PWD $ONCE; }")
    assert bash("say", envs={"ONCE": "a 'b"}).logs.stdout == ["kept /etc a 'b\n"]
    assert bash("echo 'unclosed").error.value == "2"
    with pytest.raises(e2b.TimeoutException):
        bash("while :; do sleep 1; done", timeout=2)
    assert bash("say").logs.stdout == ["kept /etc\n"]
    assert bash("exit 3").error.name == "ContextRestarted"
    assert bash("say").error.value == "127"


def test_variables_survive_a_fork_and_a_pause(box):
    box.run_code("items = [1]")
    [fork] = box.fork(timeout=3600)
    with fork:
        assert fork.run_code("items.append(2); items").text == "[1, 2]"
        fork.pause()
        fork.connect()
        assert fork.run_code("items").text == "[1, 2]"
    assert box.run_code("items").text == "[1]"
    with pytest.raises(e2b.TimeoutException, match="not found"):
        fork.run_code("items")


def test_running_code_needs_the_token(client, box):
    headers = {"E2b-Sandbox-Id": box.sandbox_id, "E2b-Sandbox-Port": "49999"}
    for path in ("/execute", "/execute/", "//execute"):
        assert httpx.post(client.url + path, headers=headers, json={"code": "1"}).status_code in (401, 404)


async def test_async_cells_take_turns():
    async with await AsyncSandbox.create("base", timeout=3600) as box:
        code = "n = globals().get('n', 0) + 1; n"
        executions = await asyncio.gather(*(box.run_code(code) for _ in range(3)))
        assert sorted(execution.text for execution in executions) == ["1", "2", "3"]
        context = await box.create_code_context()
        assert (await box.run_code(code, context=context)).text == "1"
        await box.restart_code_context(context)
        assert (await box.run_code(code, context=context)).text == "1"
        await box.remove_code_context(context)
        assert [each.id for each in await box.list_code_contexts()] == ["python"]


INSTALL = """
import zipfile
with zipfile.ZipFile("tiny-1-py3-none-any.whl", "w") as wheel:
    wheel.writestr("tiny.py", "size = 7")
    wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\\nName: tiny\\nVersion: 1")
    wheel.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true")
    wheel.writestr("tiny-1.dist-info/RECORD", "")
%pip install --no-index tiny-1-py3-none-any.whl
import tiny
tiny.size
"""
CHARTS = """
_, ((a, b), (c, d)) = plt.subplots(2, 2)
a.bar(["x", "y"], [3, 4], label="sales")
b.pie([1, 3], labels=["p", "q"])
c.scatter([1], [2])
d.boxplot([1, 2, 3, 4, 100], tick_labels=["spread"])
"""


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_default_template_is_built_on_first_use_and_draws():
    while True:
        try:
            box = Sandbox.create(timeout=3600)
            break
        except e2b.RateLimitException as error:
            assert "being built" in str(error)
    with box:
        [table] = box.run_code("import numpy, pandas; pandas.DataFrame({'a': numpy.arange(2)})").results
        assert table.data == {"a": [0, 1]} and "<table" in table.html
        assert box.run_code(INSTALL).text == "7"
        code = "%matplotlib inline\nimport matplotlib.pyplot as plt\nplt.plot([1, 2], [3, 4])\nplt.xlabel('Time (s)')"
        execution = box.run_code(f"{code}\nplt.show()")
        [line] = execution.results
        assert b64decode(line.png).startswith(b"\x89PNG") and execution.logs.stderr == []
        assert (line.chart.type, line.chart.x_unit, line.chart.elements[0].points) == ("line", "s", [(1, 3), (2, 4)])
        bar, pie, scatter, spread = box.run_code(CHARTS).results[-1].chart.elements
        assert [(each.group, each.label, each.value) for each in bar.elements] == [("sales", "x", 3), ("sales", "y", 4)]
        assert [(each.label, round(each.angle)) for each in pie.elements] == [("p", 90), ("q", 270)]
        assert (scatter.type, scatter.elements[0].points) == ("scatter", [(1, 2)])
        assert [(each.label, each.median, each.outliers) for each in spread.elements] == [("spread", 3, [100])]
