"""Reading a patch. Prose and code fences are passed over, but never anything that may be a change."""

import re
import stat

from treesearch.guest.patch import file_names
from treesearch.guest.patch.changes import BOM, FENCES, BadPatch, FilePatch, Hunk

_LONGEST_HEADER = 20_000
_MODE_OR_INDEX = re.compile(r"(new file mode|deleted file mode|new mode|old mode|index \S+)(?: ([0-7]{3,6}))?")
_HUNK = re.compile(r"@@ *-(\d{1,9})(?:,(\d{1,9}))? +\+\d+(?:,(\d{1,9}))? *(?:@@|$)")
_MAIL = re.compile(r"From [0-9a-f]{40,64} Mon Sep 17 ")
_LAST_BOUNDARY = re.compile(r"-{14}\d+\.\d+\.\d.*--")
"""Of `git format-patch --attach`."""
_LOG = re.compile(r"(commit )?[0-9a-f]{7,64}( |$)")
_LOG_FIELD = re.compile(r"(Author|Merge): |tree [0-9a-f]{40}")
_LIST_OR_RULE = re.compile(r"[-+] {1,3}\S|--")
_NOT_UNIFIED = "this is not a unified diff: each file needs `--- old` and `+++ new` lines, then `@@` hunks"
_NO_LINKS = "a patch cannot change links or submodules; use a command"
_REFUSALS = {
    r"GIT binary patch|(Binary f|F)iles .+ differ$": "a patch cannot change binary files; use a `write` action",
    r"Symbolic links .+ differ$|Submodule \S+ ([0-9a-f]+\.\.|contains )": _NO_LINKS,
    r"Only in .+: |File .+ is a .+ while file ": "the diff leaves this file out; use `diff -ruN`, or remove the line",
    r"diff --(cc|combined) |@@@ -|\* Unmerged path ": "this is the diff of a merge; compare with one parent",
    r"\*{15}( |$)(?=.*\n\*\*\* \d)": "this is a context diff, not a unified diff; use `diff -u`",
    r"\d+(,\d+)?[acd]\d+(,\d+)?\n[<>]": "this is a normal diff, not a unified diff; use `diff -u`",
    r"\*\*\* (Add|Update|Delete) File: ": _NOT_UNIFIED,
    r"[ \t>]+@@ -\d": "this hunk is indented or quoted; start its lines in the first column",
}
_REFUSED = [(re.compile(pattern, re.MULTILINE), reason) for pattern, reason in _REFUSALS.items()]


def parse(text: str) -> list[FilePatch]:
    text = text.removeprefix(BOM)
    header = re.search(r"^(diff --git |\+\+\+ ).*\n", text, re.MULTILINE)
    resaved = bool(header and header[0].endswith("\r\n"))
    files = _PatchParser(text.replace("\r\n", "\n").removesuffix("\r") if resaved else text).read()
    if not files:
        raise BadPatch(_NOT_UNIFIED)
    for file in files:
        file.resaved = resaved
        if file.moves or bool(file.old) != bool(file.new) or (file.old and file.mode):
            continue
        if not (file.old and file.hunks):
            raise BadPatch(f"{file.name}: the patch names this file, but has no `@@` hunk for it")
        if all(sign == " " for hunk in file.hunks for sign, _ in hunk.lines):
            raise BadPatch(f"{file.name}: no line of its hunks starts with '+' or '-', so they change nothing")
    return files


class _PatchParser:
    def __init__(self, text: str) -> None:
        self._lines, self._at = text.removesuffix("\n").split("\n"), 0
        self._last_ending = "\n" * text.endswith("\n")
        self._last_git = max((at for at, line in enumerate(self._lines) if line.startswith("diff --git ")), default=-1)
        self._files: list[FilePatch] = []
        self._git: tuple[str, str] | None = None
        """The names on the `diff --git` line, while its header lasts."""
        self._commit, self._logged = 0, False
        self._in_message = self._past_fence = False

    def read(self) -> list[FilePatch]:
        while self._at < len(self._lines):
            line, at = self._lines[self._at], self._at
            self._at += 1
            if line.startswith("diff --git ") and (git := file_names.of_git_line(self._header(at)[11:])):
                self._begin(*git)
                self._git = git
            elif _MAIL.match(line) or (_LOG.match(line) and _LOG_FIELD.match(self._line(at + 1))):
                self._begin_commit(line)
                self._in_message = True
            elif self._in_message and at < self._last_git and not line.startswith(("diff --cc ", "diff --combined ")):
                continue
            elif self._starts_file(at):
                self._read_names(self._header(at)[4:], self._header(at + 1)[4:])
                self._at += 1
            elif line.startswith("@@") and not line.startswith("@@@ -") and not self._in_message:
                if not self._files:
                    raise BadPatch(_NOT_UNIFIED)
                self._files[-1].hunks.append(self._read_hunk(line))
                self._git, self._past_fence = None, False
            elif not (self._git and self._read_git_header(self._files[-1], line)):
                self._pass_over(line, at)
        return self._files

    def _line(self, at: int) -> str:
        return self._lines[at] if at < len(self._lines) else ""

    def _header(self, at: int) -> str:
        if len(self._lines[at]) > _LONGEST_HEADER:
            raise BadPatch(f"line {at + 1} of the patch is a header of over {_LONGEST_HEADER} characters")
        return self._lines[at].removesuffix("\r")

    def _starts_file(self, at: int) -> bool:
        return self._line(at).startswith("--- ") and self._line(at + 1).startswith("+++ ")

    def _is_signature(self, at: int) -> bool:
        """The end of a mail, and not the removal of a line `- `."""
        if (is_mail := self._commit and not self._logged) and _LAST_BOUNDARY.fullmatch(self._line(at)):
            return True
        signature = r"(?!diff )\w" if is_mail else r"\d+\.\d+\.\d"
        return self._line(at) == "-- " and bool(re.match(signature, self._line(at + 1)))

    def _begin_commit(self, line: str) -> None:
        self._commit, self._logged, self._git = self._commit + 1, not _MAIL.match(line), None

    def _begin(self, old: str | None, new: str | None) -> None:
        old, new = file_names.unprefixed(old, new)
        self._files.append(FilePatch(old, new, file_names.roots(old, new), commit=self._commit, logged=self._logged))
        self._in_message = self._past_fence = False

    def _pass_over(self, line: str, at: int) -> None:
        if self._in_message and not line.startswith("diff --"):
            return
        for pattern, reason in _REFUSED:
            if pattern.match(f"{line[:1000]}\n{self._line(at + 1)[:10]}"):
                raise BadPatch(f"line {at + 1} of the patch, {line[:200]!r}: {reason}")
        if _LOG.match(line):  # As in `git log --oneline`.
            self._begin_commit(line)
        if not self._files:
            return
        if self._files[-1].hunks:
            self._files[-1].hunks[-1].after.append(line)
        if line.lstrip().startswith(FENCES) or self._is_signature(at):
            self._past_fence = True
        elif line.startswith(("+", "-")) and not (self._past_fence and _LIST_OR_RULE.match(line)):
            raise BadPatch(
                f"line {at + 1} of the patch, {line[:200]!r}, is in no hunk: either its `@@` line is missing, "
                "or a line above it starts with none of ' ', '+' and '-'"
            )

    def _read_git_header(self, file: FilePatch, line: str) -> bool:
        if found := re.match(r"(rename|copy) (from|to|old|new) (.+)", line):
            file.renames, file.copies, file.roots = found[1] == "rename", found[1] == "copy", None
            spaced = self._git and f"{found[3]} " in " ".join([*self._git, ""])
            name = file_names.clean(file_names.unquoted(found[3] if spaced else found[3].strip()))
            file.old, file.new = (name, file.new) if found[2] in ("from", "old") else (file.old, name)
        elif found := _MODE_OR_INDEX.match(line):
            mode = int(found[2], 8) if found[2] else None
            if mode and stat.S_IFMT(mode) not in (0, stat.S_IFREG):
                raise BadPatch(f"{file.name}: {_NO_LINKS}")
            if mode and found[1].startswith("new"):
                file.mode = stat.S_IMODE(mode)
            if found[1] == "new file mode":
                file.old = None
            elif found[1] == "deleted file mode":
                file.new = None
            elif blobs := re.fullmatch(r"index ([0-9a-f]{7,})\.\.([0-9a-f]{7,})", found[1]):
                file.blobs = blobs[1], blobs[2]
        return bool(found)

    def _read_names(self, old_text: str, new_text: str) -> None:
        old, new = file_names.of_file_line(old_text), file_names.of_file_line(new_text)
        git, self._git = self._git, None
        if git and self._completes_git_header(git, old, new):
            return
        self._begin(old, new)
        file, first = self._files[-1], self._line(self._at + 1)
        file.dated = file_names.is_dated(old_text) and file_names.is_dated(new_text)
        if file_names.is_absent(old_text) != file_names.is_absent(new_text):
            if file_names.is_absent(old_text) and first.startswith("@@ -0,0 "):
                file.old = None
            elif file_names.is_absent(new_text) and " +0,0 @@" in first:
                file.new = None

    def _completes_git_header(self, git: tuple[str, str], old: str | None, new: str | None) -> bool:
        """Only the `diff --git` line has both names of a new file, and so shows whether they have prefixes."""
        file, bare = self._files[-1], file_names.unprefixed(old, new)
        sides = zip((old, new), bare, git, (file.old, file.new), file_names.unprefixed(*git), strict=True)
        if all(not name or given == known or name in others for given, name, known, *others in sides):
            file.old, file.new = bare[0] and file.old, bare[1] and file.new
            return True
        if not (file.old and file.new) and file.blobs and (file.starts_from(b"") or file.leads_to(b"")):
            return False  # An empty file has no such lines, so they begin another.
        if file.moves or (file.mode and bare[0]) or (file.old and not file.new and bare[1]):
            raise BadPatch(f"{file.name}: the `diff --git` header and the `---` and `+++` lines name different files")
        file.old, file.new, file.roots = *bare, file_names.roots(*bare)
        return True

    def _read_hunk(self, line: str) -> Hunk:
        """Models miscount, so a header's counts are believed only where they fit."""
        header, at = _HUNK.match(line), self._at
        counts = (int(header[2] or 1), int(header[3] or 1)) if header else None
        self._at = (counts and self._counted_end(*counts)) or self._uncounted_end()
        body: list[tuple[str, str]] = []
        for text in self._lines[at : self._at]:
            if not text.startswith("\\"):
                body.append((" ", "\r\n") if text == "\r" else (text[:1] or " ", text[1:] + "\n"))
            elif body:
                body[-1] = body[-1][0], body[-1][1].removesuffix("\n")
        start = header or re.match(r"@@ *-(\d{1,9})\b", line)
        heading = line[2:].split("@@")[-1].strip()
        rest = self._last_ending if self._at == len(self._lines) else None
        return Hunk(body, int(start[1]) if start else None, counts, heading, last_ending=rest)

    def _counted_end(self, old: int, new: int) -> int | None:
        at = self._at
        while self._is_signed(at) and (old > 0 or new > 0 or self._lines[at].startswith("\\")):
            sign = self._lines[at][:1].strip("\r")
            old, new, at = old - (sign in " -"), new - (sign in " +"), at + 1
        after = next((later for later in range(at, len(self._lines)) if self._lines[later].strip()), len(self._lines))
        return at if old == new == 0 and self._ends_hunk(after) else None

    def _uncounted_end(self) -> int:
        end = self._at
        while not self._ends_hunk(end):
            if self._lines[end].startswith("+++ ") and self._line(end + 1).startswith("@@"):
                raise BadPatch(f"line {end + 1} of the patch names a file, but no `---` line stands right above it")
            end += 1
        while end > self._at and not self._lines[end - 1]:
            end -= 1
        return end

    def _is_signed(self, at: int) -> bool:
        """An empty line is context that lost its space."""
        if at == len(self._lines):
            return False
        line = self._lines[at]
        return line[:1] in " +-" or line == "\r" or bool(re.match(r"\\( .{8}|\\? ?No newline)", line))

    def _ends_hunk(self, at: int) -> bool:
        return not self._is_signed(at) or self._starts_file(at) or self._is_signature(at)
