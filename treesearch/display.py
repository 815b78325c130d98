"""Values as a terminal shows them."""

from rich.text import Text

_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"}


def plain(value: object) -> Text:
    """Text from a user or a guest, with no markup and no terminal escapes."""
    return Text("" if value is None else str(value).translate(_CONTROLS))


def brief(text: str, width: int = 60) -> str:
    line = " ".join(text[: 20 * width].split())
    return line if len(line) <= width else f"{line[: width - 1]}…"


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def score(value: float, digits: int = 6) -> str:
    """With as many more digits as keep 0.9999996 from reading as 1."""
    texts = (f"{value:.{more}g}" for more in range(digits, 18))
    return next(text for text in texts if float(text) == value or not float(text).is_integer())


def duration(seconds: float) -> str:
    if (whole := round(seconds)) < 60:
        return f"{seconds:.3g} s"
    parts = zip(divmod(whole, 60), ("min", "s"), strict=True)
    if whole >= 3600:
        parts = zip(divmod(whole // 60, 60), ("h", "min"), strict=True)
    return " ".join(f"{count} {unit}" for count, unit in parts if count)


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024 or unit == "GiB":
            break
        count /= 1024
    return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
