import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from treesearch.guest.patch.changes import BadPatch
from treesearch.guest.patch.hunks import apply
from treesearch.guest.patch.parser import parse
from treesearch.guest.scanner import ScannedFile
from treesearch.service import diff

HEAD = "--- a/f\n+++ b/f\n"
PLAIN = HEAD + "@@ -1,3 +1,3 @@\n a\n-b\n+B\n c\n"


def patched(patch, text):
    [file] = parse(patch)
    assert file.new == "f"
    return apply(file, text.encode()).decode()


@pytest.mark.parametrize(
    "patch",
    [
        PLAIN,
        PLAIN.rstrip(),
        PLAIN + "\n\n",
        PLAIN + "   \n",
        "\ufeff" + PLAIN.replace("\n", "\r\n"),
        f"Here it is:\n```diff\n{PLAIN}```\n- it fixes b\n",
        f"Subject: fix\n---\n f | 2 +-\n\ndiff --git a/f b/f\nindex 1..2 100644\n{PLAIN}-- \n2.47.0\n",
        PLAIN.replace("-1,3 +1,3", "-40,1 +40,9"),
        PLAIN.replace("-1,3 +1,3", "-1,2 +1,2"),
        PLAIN.replace(" -1,3 +1,3 @@", ""),
        PLAIN.replace("a/f", "f\t2024-01-01").replace("b/f", "./f"),
        PLAIN.replace(" a\n", " a  \n"),
    ],
)
@pytest.mark.parametrize("text", ["a\nb\nc\n", "0\r\na\r\nb\r\nc\r\n", "\ufeffa\nb\nc"])
def test_patches_and_files_as_they_really_come(patch, text):
    assert patched(patch, text) == text.replace("b", "B")


def test_the_nearest_match_wins_and_a_blank_line_is_context():
    assert patched(HEAD + "@@ -5,2 +5,2 @@\n\n-x\n+y\n", "\nx\n-\n\nx\n") == "\nx\n-\n\ny\n"


@pytest.mark.parametrize(
    ("patch", "complaint"),
    [
        ("", "not a unified diff"),
        ("@@ -1 +1 @@\n-a\n+b\n", "not a unified diff"),
        (HEAD, "no `@@` hunk"),
        (PLAIN.replace("-b", "-z"), "hunk 1 does not apply"),
        (HEAD + "@@\n-a\n+A\nb\n-c\n+C\n", "starts with none of"),
        ("diff --git a/f b/f\nGIT binary patch\n", "binary"),
        ("diff --git a/f b/f\nnew file mode 120000\n", "links"),
    ],
)
def test_a_bad_patch_is_explained(patch, complaint):
    with pytest.raises(BadPatch, match=re.escape(complaint)):
        patched(patch, "a\nb\nc\n")


TEXTS = st.lists(st.sampled_from(["a\n", "b\n", "a\r\n", "\n", "-- x\n", "++ y\n", "@@\n", "c", "\r"])).map("".join)


@pytest.mark.parametrize("most", [0, diff._MAX_MATCHING])
@settings(deadline=None, derandomize=True, database=None, max_examples=200)
@given(TEXTS, TEXTS)
def test_a_diff_applies_to_the_byte(most, before, after):
    entry = ScannedFile(b"/f", 0o100644, 0, 0, 0, 0, 0)
    with pytest.MonkeyPatch.context() as patcher:
        patcher.setattr(diff, "_MAX_MATCHING", most)
        patch = diff._section(b"/f", entry, entry, before, after)
    assert (patched(patch, before) if patch else before) == after
