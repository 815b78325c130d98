"""The manual's examples run, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import treesearch
from tests.scripted import block, scripted_model

CHECKOUT = Path(__file__).parents[1]
PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]
TUTORIAL = CHECKOUT / "docs/tutorial.md"
EXAMPLES = [
    pytest.param(code, id=f"{page.name}-{number}")
    for page in PAGES
    if page != TUTORIAL and page.name != "training.md"  # That needs torch, so tests/trainers/test_trl.py runs it.
    for number, code in enumerate(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE), 1)
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_example(client, tmp_path, code):
    env = os.environ | {"TREESEARCH_URL": client.url, "TREESEARCH_API_KEY": client.api_key}
    ran = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr


@pytest.mark.slow
def test_the_tutorial_from_first_to_last(tmp_path):
    blocks = re.findall(r"^```(python|sh)\n(.*?)^```", TUTORIAL.read_text(), re.DOTALL | re.MULTILINE)
    with treesearch.local(runtime="gvisor") as client, scripted_model() as model:
        model.answer = lambda body: block("mkdir " + re.search("/(apple|bread)", str(body["messages"]))[0])
        env = os.environ | {"TREESEARCH_URL": client.url, "TREESEARCH_API_KEY": client.api_key}
        env |= {"OPENAI_BASE_URL": model.url, "TREESEARCH_MODEL": "scripted"}
        env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
        for language, code in blocks:
            command = [sys.executable, "-c", code] if language == "python" else ["bash", "-ec", code]
            ran = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
            assert ran.returncode == 0, code + ran.stdout + ran.stderr
        assert [tree.best_reward for run in ("mcts", "chains", "agent") for tree in client.trees(run=run)] == [1] * 6
    assert "mkdir /apple" in (tmp_path / "trajectories.jsonl").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    def leads_somewhere(target, anchor):
        path = page.parent / target if target else page
        if not (anchor and path.exists()):
            return path.exists()
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
        return anchor in (re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings)

    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    links = re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)]*)\)", prose)
    assert [link for link in links if not leads_somewhere(*link)] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_the_source_files_that_the_manual_names_exist():
    folders = "api|treesearch|vmm|storage|envd|tests|bench"
    named = {name for page in PAGES for name in re.findall(rf"`((?:{folders})/[\w/]+\.pyi?)`", page.read_text())}
    assert named
    # reliability.md names its tests from within tests/.
    assert [name for name in named if not ((CHECKOUT / name).exists() or (CHECKOUT / "tests" / name).exists())] == []
