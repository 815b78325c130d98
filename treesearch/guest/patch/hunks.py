"""Finding each hunk's place in a file, and making its change there."""

import re
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from itertools import pairwise, takewhile

from treesearch.guest.patch.changes import BOM, CUT_OFF, FENCES, BadPatch, FilePatch, Hunk

_MARGIN = 3
"""A miscounted header was written by hand, so its nearest match must be this many times nearer than the next."""


def apply(patch: FilePatch, data: bytes) -> bytes:
    if not patch.hunks:
        return data
    text = data.decode(errors="surrogateescape")
    verbatim = not patch.resaved and (patch.dated or patch.starts_from(data))
    spelt = any(BOM in "".join(hunk.old) or (verbatim and hunk.start == 0) for hunk in patch.hunks)
    mark = BOM if text.startswith(BOM) and not spelt else ""
    lines = re.findall(r"[^\n]*\n|[^\n]+", text.removeprefix(mark))
    newline = "\r\n" if "\n" in text and text.count("\n") == text.count("\r\n") else "\n"
    result: list[str] = []
    done, unterminated = 0, False
    for at, hunk in _HunkLocator(patch, lines).places():
        found, (before, after) = lines[at : at + len(hunk.old)], hunk.context
        literal = verbatim or (bool(found) and found == hunk.old and not patch.resaved)
        new = _replacement(found, hunk, None if literal else newline)
        result += lines[done : at + before] + new[before : len(new) - after]
        done = at + len(found) - after
        unterminated |= bool(new and found) and not _ending(found[-1]) and bool(_ending(hunk.old[-1]))
    result += lines[done:]
    result[:-1] = [line if _ending(line) else line + newline for line in result[:-1]]
    if unterminated and result:  # The hunk did not know that the file ends without a newline.
        result[-1] = result[-1].removesuffix(_ending(result[-1]))
    return (mark * bool(result) + "".join(result)).encode(errors="surrogateescape")


def _ending(line: str) -> str:
    return "\r\n" if line.endswith("\r\n") else "\n" if line.endswith("\n") else ""


def _replacement(found: list[str], hunk: Hunk, newline: str | None) -> list[str]:
    """Where the hunk has the file's line endings wrong, the file's win. `newline` is for a hunk that shows none."""
    endings = [pair for pair in zip(map(_ending, found), map(_ending, hunk.old), strict=True) if all(pair)]
    if endings or newline == "\n":
        newline = next((real for real, shown in endings if real != shown), None)
    remaining, result = iter(found), []
    for sign, text in hunk.lines:
        if sign == "+":
            result.append(text.removesuffix(_ending(text)) + newline if newline and _ending(text) else text)
        elif (kept := next(remaining)) and sign == " ":
            result.append(kept)
    return result


def _prefer(places: list[int], test: Callable[[int], bool]) -> list[int]:
    return list(filter(test, places)) or places


class _HunkLocator:
    def __init__(self, patch: FilePatch, lines: list[str]) -> None:
        self._patch, self._lines = patch, lines
        self._number = 0
        self._shift = 0
        """How far from its stated line the last hunk was."""
        self._end = 0
        """Of the last hunk's changes."""

    def places(self) -> list[tuple[int, Hunk]]:
        """Of the hunks that change something, in the file's order. They may share context, but not changes."""
        placed = []
        for hunk in self._patch.hunks:
            self._number += 1
            at = self._locate(hunk) if hunk.old else self._insertion(hunk)
            self._require_whole(hunk, at + len(hunk.old))
            if not hunk.counted:
                self._require_signs(hunk, at)
            start, self._end = at + hunk.context[0], at + len(hunk.old) - hunk.context[1]
            if hunk.start is not None and hunk.old:
                self._shift = at - (hunk.start - 1)
            if hunk.context[0] < len(hunk.lines):
                placed.append((start, self._end, self._number, at, hunk))
        placed.sort()
        for earlier, (start, end, self._number, _, hunk) in pairwise(placed):
            if start < earlier[1] or ((start, end) == earlier[:2] and hunk.old):
                raise self._refusal(f"changes the same lines as hunk {earlier[2]}; make them one hunk")
        return [(at, hunk) for *_, at, hunk in placed]

    def _refusal(self, reason: str) -> BadPatch:
        return BadPatch(f"{self._patch.name}: hunk {self._number} {reason}")

    def _insertion(self, hunk: Hunk) -> int:
        """With no line to match, only a header that is right can say where."""
        if not hunk.lines or (not self._lines and (hunk.start or 0) <= 1):
            return 0
        if hunk.start is None or not hunk.counts or (hunk.counts[0] and hunk.start):
            raise self._refusal("does not say where its lines go; add lines of context, each after a space")
        if not 0 <= (at := hunk.start + self._shift * bool(hunk.start)) <= len(self._lines) + 1:
            raise self._refusal(f"adds lines after line {hunk.start}, but the file has {len(self._lines)}")
        return min(at, len(self._lines))

    def _locate(self, hunk: Hunk) -> int:
        size, (before, after) = len(hunk.old), hunk.context
        near, last = None if hunk.start is None else max(hunk.start - 1, 0) + self._shift, len(self._lines) - size
        # diff gives less context after a change than before it only at the end of a file.
        at_end = hunk.counted and after < before and self._fits(hunk, last)
        by_tool = self._patch.dated or self._patch.blobs
        if hunk.counted and near is not None and near >= 0 and self._lines[near : near + size] == hunk.old:
            places = [near, last] if at_end and by_tool and not after else [near]
        else:
            places = self._candidates(hunk, near)
            places += [last] if at_end and near not in places else []
        if len(places := sorted(set(places))) > 1:
            where = ", ".join(str(at + 1) for at in places[:10])
            raise self._refusal(f"fits at lines {where}; add context that tells them apart, or the right line numbers")
        return places[0]

    def _candidates(self, hunk: Hunk, near: int | None) -> list[int]:
        size, loose = len(hunk.old), self._matches(hunk)
        if not loose:
            raise self._refusal(f"does not apply. It expects:\n{''.join(hunk.old[:20])}")
        places = _prefer(loose, lambda at: self._fits(hunk, at))
        if near is not None and near in loose and near not in places:
            return [near, *places]
        if not all(_ending(text) for _, text in hunk.lines):
            places = _prefer(places, lambda at: at + size == len(self._lines))
        if hunk.after and not hunk.counted:  # It may be context that lost its space.
            following = [line.rstrip() for line in hunk.after[: 1 if hunk.after[0] else 2]]
            places = _prefer(places, lambda at: self._bare[at + size : at + size + len(following)] == following)
        if len(places) == 1:
            return places
        if near is None:
            return self._by_order(hunk, places)
        if exact := [at for at in (near, near - self._shift) if at in places]:
            return exact[:1]
        least = min(abs(at - near) for at in places)
        return [at for at in places if abs(at - near) <= least * (1 if hunk.counted else _MARGIN)]

    def _by_order(self, hunk: Hunk, places: list[int]) -> list[int]:
        """A hunk with no line number follows the line that its header quotes, and lies between its neighbours."""
        headed = [at for at, line in enumerate(self._bare) if hunk.heading and line.lstrip().startswith(hunk.heading)]
        if len(headed) == 1 and (below := [at for at in places if at >= headed[0]]):
            return below[:1]
        limit = self._limits[self._number]
        between = (at for at in places if self._end <= at + hunk.context[0])
        return [at for at in between if at + len(hunk.old) - hunk.context[1] <= limit] or places

    @cached_property
    def _limits(self) -> list[int]:
        """For each hunk, the last line at which its changes can start and leave room for those after it."""
        limits = [len(self._lines)]
        for hunk in reversed(self._patch.hunks):
            room = limits[-1] - len(hunk.old) + hunk.context[1]
            starts = (at + hunk.context[0] for at in (self._matches(hunk) if hunk.old else ()) if at <= room)
            limits.append(max(starts, default=limits[-1]))
        return limits[::-1]

    def _require_whole(self, hunk: Hunk, end: int) -> None:
        # Wrong counts alone prove nothing, but these could be right, and promise added lines where the patch stops.
        (old, new), sign = hunk.missing, hunk.lines[-1][0] if hunk.lines else "-"
        if (
            new > old
            and end + old <= len(self._lines)
            and (sign == "-" or (sign == "+" and old and not hunk.last_ending))
        ):
            raise self._refusal(CUT_OFF)

    def _require_signs(self, hunk: Hunk, start: int) -> None:
        """What seemed to end the hunk, such as prose or a code fence, may be a line of it that lost its sign."""
        end, (old, new) = start + len(hunk.old), hunk.lacking
        for at, line in enumerate(hunk.after, end):
            if line.startswith("+") or (line.startswith("-") and self._is_at(line[1:], at)):
                if at > end:
                    raise self._unsigned(hunk.after[0])
                break
            if not (self._is_at(line, at) or (line.startswith(" ") and self._is_at(line[1:], at))):
                self._require_prose(hunk, hunk.after[at - end :], at)
                break
            if at - end + 1 == old > new and (first := next(filter(str.strip, hunk.after[:old]), None)):
                raise self._unsigned(first)  # The counts fit if it is a removal.
        # Context that begins with a plus, and has lost its space, looks like an addition beside the file's own line.
        for lines, beside in ((hunk.lines, start - 1), (hunk.lines[::-1], end)):
            for _, text in takewhile(lambda line: line[0] == "+", lines) if hunk.old else ():
                if self._is_at(f"+{text}", beside):
                    raise self._refusal(f"may have context without its space: {'+' + text.rstrip()!r}")

    def _require_prose(self, hunk: Hunk, rest: list[str], end: int) -> None:
        """Lines after the hunk that the file does not have next, and which may have been meant for it."""
        rest = list(takewhile(lambda line: not line.lstrip().startswith((*FENCES, "diff -", "Index: ")), rest))
        if not (first := next(filter(str.strip, rest), None)):
            return
        old, new = hunk.lacking
        # Counts are often wrong and prose is set apart, so past a blank line only counts that fit exactly say anything.
        size, adjoins = len("\n".join(rest).rstrip().split("\n")), first is rest[0]
        promised = 0 < new - old <= size if adjoins else (old, new) == (0, size)
        context_follows = any(line.strip() and line[0] == " " and self._is_at(line[1:], end) for line in rest)
        if promised or context_follows or not hunk.lines or (adjoins and not hunk.old):
            raise self._unsigned(first)

    def _unsigned(self, line: str) -> BadPatch:
        return self._refusal(f"has a line that starts with none of ' ', '+' and '-': {line[:200]!r}")

    def _is_at(self, text: str, at: int) -> bool:
        return 0 <= at < len(self._bare) and text.rstrip() == self._bare[at]

    def _fits(self, hunk: Hunk, at: int) -> bool:
        """Line endings aside."""
        found = self._lines[at : at + len(hunk.old)] if at >= 0 else []
        return [line.rstrip("\r\n") for line in found] == [line.rstrip("\r\n") for line in hunk.old]

    def _matches(self, hunk: Hunk) -> list[int]:
        """Trailing spaces aside too."""
        wanted = [line.rstrip() for line in hunk.old]
        rarest = min(range(len(wanted)), key=lambda at: len(self._index[wanted[at]]))
        starts = (at - rarest for at in self._index[wanted[rarest]] if at >= rarest)
        return [at for at in starts if self._bare[at : at + len(wanted)] == wanted]

    @cached_property
    def _bare(self) -> list[str]:
        return [line.rstrip() for line in self._lines]

    @cached_property
    def _index(self) -> dict[str, list[int]]:
        index = defaultdict(list)
        for at, line in enumerate(self._bare):
            index[line].append(at)
        return index
