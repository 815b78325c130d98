"""Values as a terminal shows them."""

from rich.text import Text

_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"}


def plain(value: object) -> Text:
    """Text from a user or a guest, with no markup and no terminal escapes."""
    return Text("" if value is None else str(value).translate(_CONTROLS))


def brief(text: str, width: int = 60) -> str:
    line = " ".join(text[: 20 * width].split())
    return line if len(line) <= width else f"{line[: width - 1]}…"


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024 or unit == "GiB":
            break
        count /= 1024
    return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
