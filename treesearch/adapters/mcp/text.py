"""What a model is shown. Each part is bounded, and says what it leaves out and how to get that."""

from collections.abc import AsyncIterator

from treesearch import Diff, InvalidRequest, Observation

MAX_TEXT = 24_000
"""Characters of output in one result."""
_MAX_FILES = 100


def outcome(seen: Observation, timeout: float, limit: int = MAX_TEXT) -> str:
    status = f"Timed out after {timeout:g} s, and was killed." if seen.timed_out else f"Exit code {seen.exit_code}."
    output = seen.stdout + seen.stderr
    return f"{status}\n{_clipped(output, limit, 'send the output to a file, and read that')}" if output else status


def changes(diff: Diff) -> str:
    if not diff.files:
        return "No file differs."
    listed = "\n".join(f"{file.status} {file.path}" for file in diff.files[:_MAX_FILES])
    parts = [_clipped(listed, MAX_TEXT // 4, "give `paths`")]
    if diff.truncated or len(diff.files) > _MAX_FILES:
        parts.append(f"[At least {len(diff.files)} files differ, and not all is shown; give `paths`.]")
    return "\n".join([*parts, "", _clipped(diff.patch, MAX_TEXT * 3 // 4, "give `paths`")]).rstrip("\n")


async def page(chunks: AsyncIterator[bytes], start_line: int, max_lines: int) -> str:
    """Whole lines of a file, which is read no further than they go."""
    to_skip, data = start_line - 1, b""
    async for chunk in chunks:
        *skipped, rest = chunk.split(b"\n", to_skip)
        to_skip -= len(skipped)
        data += b"" if to_skip else rest
        if len(data) > MAX_TEXT:
            break
    if not data:
        return "[The file is empty.]" if start_line == 1 else f"[The file ends before line {start_line}.]"
    if b"\0" in data[:MAX_TEXT]:
        raise InvalidRequest("this file is not text; look into it with a command, such as `od -c FILE | head`")
    *lines, unfinished = data[:MAX_TEXT].split(b"\n", max_lines)
    if len(data) <= MAX_TEXT and (len(lines) < max_lines or not unfinished):
        return data.decode(errors="replace")
    cut = "" if lines else f"Line {start_line} is cut after {MAX_TEXT} bytes; `cut -b` shows the rest. "
    shown = b"\n".join(lines := lines or [unfinished]).decode(errors="replace")
    return f"{shown}\n[{cut}Read on with start_line={start_line + len(lines)}.]"


def _clipped(text: str, limit: int, advice: str) -> str:
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]}\n[The middle is left out. To see it, {advice}.]\n{text[-half:]}"
