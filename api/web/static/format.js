// Numbers and text, as people read them.

const orDash = (format) => (value) => (value == null ? "–" : format(value));
const digits = (value) => String(Number(value.toPrecision(3)));

export const count = orDash((value) => value.toLocaleString("en"));
export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
export const score = orDash((value) => (Math.abs(value) >= 1e3 && Math.abs(value) < 1e9 ? value.toFixed(0) : digits(value)));

export const bytes = orDash((value) => {
  const power = Math.min(Math.floor(Math.log2(Math.max(value * 1.024, 1)) / 10), 5);
  return `${score(value / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power]}`;
});

export const duration = orDash((milliseconds) => {
  const units = [["d", 864e5], ["h", 36e5], ["min", 6e4], ["s", 1e3]];
  const [unit, size] = units.find(([, size]) => milliseconds >= size) ?? ["ms", 1];
  return `${digits(milliseconds / size)} ${unit}`;
});

export function ago(time) {
  const seconds = Date.now() / 1000 - time;
  const unit = [["day", 86400], ["hour", 3600], ["minute", 60]].find(([, size]) => seconds >= size);
  return unit ? `${plural(Math.floor(seconds / unit[1]), unit[0])} ago` : "just now";
}

/** Drops colour codes, and makes visible the characters that could hide text or reorder it. */
export const printable = (text) =>
  text
    .replace(/\x1b\[[0-9;]*m|\r(?=\n)/g, "")
    .replace(/[\0-\x08\x0b-\x1f]/g, (control) => String.fromCharCode(0x2400 + control.charCodeAt(0)))
    .replace(/[\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g, (control) => `\\u${control.charCodeAt(0).toString(16).padStart(4, "0")}`);

export const title = (node) => printable(node.label).replace(/\s+/g, " ") || (node.parent ? "checkpoint" : "root");

export const marks = (facts) =>
  [facts.state !== "ready" && facts.state, facts.failed && "failed", facts.terminal, facts.pinned && "pinned", facts.link && "linked"].filter(Boolean);
