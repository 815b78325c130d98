"""Output as a terminal draws it. api/web/static/screen.js does the same in the page."""

import re

_CONTROL = re.compile(r"(\x1b\[[0-9;?]*[A-Za-z]|[\r\n\x08])")


def on_screen(output: str) -> str:
    """What a terminal is left showing, once a progress bar has drawn over itself."""
    if not any(control in output for control in "\r\x08\x1b"):
        return output
    lines, row, column = [list[str]()], 0, 0
    for at, piece in enumerate(_CONTROL.split(output)):
        if not at % 2:
            lines[row] += " " * (column - len(lines[row])) if piece else ""
            lines[row][column : column + len(piece)] = piece
            column += len(piece)
        elif piece == "\n":
            row, column = row + 1, 0
            lines += [[]] if row == len(lines) else []
        elif piece in ("\r", "\x1b[G", "\x1b[0G", "\x1b[1G"):
            column = 0
        elif piece == "\x08":
            column = max(column - 1, 0)
        elif piece[-1] == "K" and piece != "\x1b[1K":
            del lines[row][0 if piece == "\x1b[2K" else column :]
        elif re.fullmatch(r"\d{0,4}[AF]", piece[2:]):
            row, column = max(row - (int(piece[2:-1] or 1) or 1), 0), column if piece[-1] == "A" else 0
    return "\n".join(map("".join, lines))
