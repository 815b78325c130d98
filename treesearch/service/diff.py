"""diff: compare two nodes' files in throw-away forks, which see what was never synced."""

import codecs
import difflib
import os
import re
import stat
from collections.abc import Iterator
from contextlib import aclosing
from typing import Any

from storage.concurrency import in_thread
from treesearch.context import Context
from treesearch.errors import InvalidRequest
from treesearch.guest.client import GuestClient
from treesearch.guest.file_compare import compare
from treesearch.guest.scanner import ScannedFile
from treesearch.models.records import ChangedFile, Diff, FileBefore
from treesearch.models.tokens import shared_length

MAX_LISTED = 50_000
MAX_READ = 1000
MAX_TEXT = (1 << 20) - 1
"""Bytes of one file: less than a chunk, so one read has all of it."""
MAX_PATCH = 8 << 20
_MAX_MATCHING = 25_000_000
"""Pairs of lines. Matching can take quadratic time, so past this a changed stretch is shown as replaced whole."""
_CONTEXT = 3


async def diff(context: Context, node: str, against: str | None, paths: list[str]) -> Diff:
    nodes = context.lineage.nodes
    against = against or nodes.get(node).parent
    if against is None:
        raise InvalidRequest(f"node {node} has no parent; name another node in `against`")
    related = nodes.manifest(node).boot == nodes.manifest(against).boot
    async with (
        context.slots(node, against, count=2),
        context.fork(against, frozen=True, has_slot=True) as before,
        context.fork(node, beside=before, frozen=True) as after,
    ):
        roots = {path for path, _ in await before.scanner.resolve([path.encode() for path in paths or ["/"]])}
        found = await compare(before, after, roots, related)
        pairs = ((_unless_folder(found.old.get(path)), _unless_folder(found.new.get(path))) for path in found.differing)
        result, room = Diff(files=[], patch="", truncated=False), MAX_PATCH
        for old, new in pairs:
            if not (entry := new or old):
                continue
            if len(result.files) == MAX_LISTED:
                result.truncated = True
                break
            result.files.append(file := _describe(entry, old, new))
            if len(result.files) > MAX_READ or room < 0:
                result.truncated, file.left_out = True, "limit" if entry.is_file else None
                continue
            texts = await _text(before, old), await _text(after, new)
            file.binary = None in texts
            if texts[0] is None or texts[1] is None or not all(side.is_file for side in (old, new) if side):
                continue
            if any(side and side.size > MAX_TEXT for side in (old, new)):
                result.truncated, file.left_out = True, "too_large"
                continue
            section = await in_thread(_section, entry.path, old, new, texts[0], texts[1])
            room -= len(section)
            if room < 0:
                result.truncated, file.left_out = True, "limit"
            else:
                result.patch += section
        return result


def _unless_folder(entry: ScannedFile | None) -> ScannedFile | None:
    return None if entry and entry.is_folder else entry


def _describe(entry: ScannedFile, old: ScannedFile | None, new: ScannedFile | None) -> ChangedFile:
    return ChangedFile(
        path=entry.path.decode(errors="replace"),
        status="changed" if old and new else "added" if new else "removed",
        before=FileBefore(**_attributes(old)) if old and new else None,
        **_attributes(entry),
    )


def _attributes(entry: ScannedFile) -> dict[str, Any]:
    return {
        "type": "file" if entry.is_file else "symlink" if entry.target else "other",
        "size": entry.size,
        "mode": stat.S_IMODE(entry.mode),
        "target": entry.target.decode(errors="replace") if entry.target else None,
        "owner": f"{entry.owner}:{entry.group}",
    }


async def _text(guest: GuestClient, entry: ScannedFile | None) -> str | None:
    """Its first chunk, or None if that is not text."""
    if not (entry and entry.is_file and entry.size):
        return ""
    async with aclosing(guest.files.read(os.fsdecode(entry.path), "root")) as chunks:
        data = await anext(chunks)
    try:
        return None if b"\0" in data else codecs.getincrementaldecoder("utf-8")().decode(data, entry.size <= MAX_TEXT)
    except UnicodeDecodeError:
        return None


def _section(path: bytes, old: ScannedFile | None, new: ScannedFile | None, before: str, after: str) -> str:
    a, b = _quoted(b"a" + path), _quoted(b"b" + path)
    lines = []
    if not old or not new:
        lines += [f"{'new' if new else 'deleted'} file mode {side.mode:o}\n" for side in (old, new) if side]
    elif old.mode != new.mode:
        lines.append(f"old mode {old.mode:o}\nnew mode {new.mode:o}\n")
    if before != after:
        lines.append(f"--- {a if old else '/dev/null'}\n+++ {b if new else '/dev/null'}\n")
        hunks = _hunks(*(re.findall(r"[^\n]*\n|[^\n]+", text) for text in (before, after)))
        lines += (line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in hunks)
    return f"diff --git {a} {b}\n{''.join(lines)}" if lines else ""


def _quoted(name: bytes) -> str:
    escaped = re.sub(rb'[^ -~]|["\\]', lambda found: b"\\%03o" % found[0][0], name).decode()
    return f'"{escaped}"' if "\\" in escaped or " " in escaped else escaped


def _hunks(old: list[str], new: list[str]) -> Iterator[str]:
    head = shared_length(old, new)
    tail = shared_length(old[head:][::-1], new[head:][::-1])
    skipped, dropped = max(head - _CONTEXT, 0), max(tail - _CONTEXT, 0)
    old, new = old[skipped : len(old) - dropped], new[skipped : len(new) - dropped]
    if len(old) * len(new) <= _MAX_MATCHING:
        lines = list(difflib.unified_diff(old, new, n=_CONTEXT))[2:]
    else:
        head, tail = head - skipped, tail - dropped
        removed, added = old[head : len(old) - tail], new[head : len(new) - tail]
        parts = (" ", old[:head]), ("-", removed), ("+", added), (" ", old[len(old) - tail :])
        lines = [f"@@ -1,{len(old)} +1,{len(new)} @@\n", *(sign + line for sign, part in parts for line in part)]
    for line in lines:
        yield re.sub(r"(?<=[-+])\d+", lambda start: str(int(start[0]) + skipped), line) if line[0] == "@" else line
