import pytest

from tests.scripted import call
from treesearch.algorithms.replies import command_in, command_of, require_finish

README = "cat > README.md <<'EOF'\n# Use\n```\nmake\n```\nEOF"


@pytest.mark.parametrize(
    ("reply", "command"),
    [
        ("<think>```bash\nno\n```</think>```Bash\nls\n```", "ls"),
        ("```python\nx\n```\nso\n```\ncat <<E\n a\nE\n```", "cat <<E\n a\nE"),
        ("````sh\necho '\n```\n'\n````", "echo '\n```\n'"),
        ("All done.", ""),
        ("<think>Perhaps\n```bash\nrm -rf /app\n```\nbut", ""),
        ("Well. <thinking>\n```bash\nrm -rf /app\n```", ""),
        ("```bash\nls\n```\n<think>\n```bash\nrm -rf /app\n```", "ls"),
        ("Perhaps\n```bash\nno\n```\n</think>\n```bash\nls\n```", "ls"),
        ("Perhaps\n```bash\nno\n```</think>```bash\nls\n```", "ls"),
        ("Perhaps\n```bash\nno, wait</think>\n```bash\nls\n```", "ls"),
        ("```bash\ngrep -c '</think>' log\n```", "grep -c '</think>' log"),
        ("<think>hm</think>\n```bash\necho '<think>a</think>'\n```", "echo '<think>a</think>'"),
        ("The `<think>` tag:\n```bash\nls\n```", "ls"),
        ("It printed:\n```\nrm: refusing\n```\nSo:\n```bash\nls\n```", "ls"),
        ("> ```bash\n> rm x\n> ```\nNo:\n```bash\nls\n```", "ls"),
        ("```markdown\nUse:\n```bash\nrm x\n```\n```\n```bash\nls\n```", "ls"),
        (f"```bash\n{README}\n```", README),
        ("1. Write it:\n   ```bash\n   cat <<E\n     a\n   E\n   ```", "cat <<E\n  a\nE"),
        ("```bash\r\necho $((1<<n))\r\npwd\r\n```\r\n", "echo $((1<<n))\npwd"),
        ("```bash\nls\n```\nthen\n```bash\npwd\n```", "ls"),
        ("```bash\nrm -rf /app/bui", ""),
        ("[THINK]\n```bash\nrm x\n```\n[/THINK]\n```bash\nls\n```", "ls"),
        ("<Thought>\n```bash\nrm x\n```\n</Thought>\n```bash\nls\n```", "ls"),
        ("```bash\nls\n```\nSee [reasoning].", "ls"),
    ],
)
def test_only_the_intended_command_is_found(reply, command):
    assert command_in(reply) == command


@pytest.mark.parametrize(
    "reply",
    [
        *("", " \n", "<think>Done, I think", "<think>a</think>", "```bash\nls", "```bash\n\n```", "```bash ls```"),
        *("```python\nprint(1)\n```", "```console\n$ ls\n```", "~~~bash\nls\n~~~", "``bash\nls\n``", "Run ```ls```"),
        *("ls", "mkdir -p /app/out", "$ make test", "`touch a.txt`", "./configure", "jq . a.json | head", "x=1"),
        *("To make it:\n\ntouch a.txt", "You can use `ls -la` for that.", "rm *.", "<bash>ls</bash>"),
        '<tool_call>\n{"name": "bash"}\n</tool_call>',
        *("Run: ```bash\nls\n```\nIt lists. Then: ```bash\npwd\n```", "```bash\nls```\nOutput:\n```\na\n```"),
        *("```zsh\nls\n```\nOutput:\n```\nrm: x\n```", "```bash title=a\nls\n```\n```\na\n```"),
        *("ls -la /app.", "md5sum a.txt", "Command: ls", "[bash]ls[/bash]", '{"arguments": {"command": "ls"}}'),
    ],
)
def test_a_failed_try_at_a_command_is_no_finish(reply):
    assert command_in(reply) == ""
    with pytest.raises(ValueError, match=r"\w"):
        require_finish(reply, strict=False)


@pytest.mark.parametrize(
    "reply",
    [
        *("Done.", "done", "The task is solved.", "<think>```bash\nls\n```</think>All done!", "the answer is 3"),
        *("I ran `pytest -q`, and it passes.", "find the result in out.txt.", "Summary:\n- fixed `slugify`\n- tested"),
        *("/app/out.txt now has the count.", "3 > 2, so it holds"),
    ],
)
def test_plain_prose_finishes(reply):
    assert command_in(reply) == ""
    require_finish(reply, strict=False)


def test_in_strict_mode_nothing_is_guessed():
    for reply in ("DONE", "It works.\n\n**Done.**\n", "It printed:\n```\n3\n```\nDONE"):
        assert command_in(reply, strict=True) == ""
        require_finish(reply, strict=True)
    for reply in ("The task is solved.", "I am not DONE", "<think>\nDONE"):
        with pytest.raises(ValueError, match=r"DONE|no answer"):
            require_finish(reply, strict=True)
    assert command_in("```bash\nls\n```\nDONE", strict=True) == "ls"
    with pytest.raises(ValueError, match="2 blocks"):
        command_in("Not\n```bash\nrm x\n```\nbut\n```bash\nls\n```", strict=True)


def test_a_call_runs_only_if_its_tool_is_a_shell():
    assert command_of(call("1", {"cmd": "ls"}, "do")) == "ls"
    assert command_of(call("1", {"command": ["sh", "-c", "a b"], "timeout": 5}, "shell")) == "sh -c 'a b'"
    for arguments in ({"command": "view", "path": "/a"}, {"path": "/a"}, {"command": " "}, '{"command": "l', "[]"):
        with pytest.raises(ValueError, match="editor"):
            command_of(call("1", arguments, "editor"))
