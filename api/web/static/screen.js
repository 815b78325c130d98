// Output as a terminal would be left showing it, once a progress bar has drawn over itself.

const CONTROL = /(\x1b\[[0-9;?]*[A-Za-z]|[\r\n\x08])/;

/** Whether it moves the cursor, and so may have drawn over something. */
export const redraws = (output) => /\r(?!\n)|\x08|\x1b\[[0-9;?]*[A-Za-ln-z]/.test(output);

export function onScreen(output) {
  if (!redraws(output)) return output.replace(/\x1b\[[0-9;?]*m|\r/g, "");
  const lines = [[]];
  let row = 0, column = 0;
  output.split(CONTROL).forEach((piece, at) => {
    const line = lines[row], up = /^..(\d{0,4})([AF])$/.exec(piece);
    if (at % 2 === 0) for (const letter of piece) line[column++] = letter;
    else if (piece === "\n") (lines[++row] ??= []), (column = 0);
    else if (/^(\r|..[01]?G)$/.test(piece)) column = 0;
    else if (piece === "\x08") column = Math.max(column - 1, 0);
    else if (piece.endsWith("K") && piece !== "\x1b[1K") line.splice(piece === "\x1b[2K" ? 0 : column);
    else if (up) [row, column] = [Math.max(row - (Number(up[1]) || 1), 0), up[2] === "A" ? column : 0];
  });
  return lines.map((line) => Array.from(line, (letter) => letter ?? " ").join("")).join("\n");
}
