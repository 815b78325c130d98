// Numbers and text, as people read them.

const orDash = (format) => (value, ...more) => (value == null ? "–" : format(value, ...more));
const rounded = (value, digits = 3) => Number(value.toPrecision(digits));
const MAX_DIGITS = 15; // Beyond these, two numbers differ only by how they were added up.

export const count = orDash((value) => value.toLocaleString("en"));
export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
export const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
export const ratio = (value) => String(rounded(value));
export const percent = (share) => `${score(100 * share, [0, 100], true)}%`;

/** With as many digits as tell it from the nearest whole number, and from its neighbours among the sorted `others`. */
export const score = orDash((value, others = [], mayLookWhole = false) => {
  const rivals = [others[d3.bisectLeft(others, value) - 1], others[d3.bisectRight(others, value)], mayLookWhole ? undefined : Math.round(value)];
  const distinct = rivals.filter((rival) => rival !== undefined && rounded(rival, MAX_DIGITS) !== rounded(value, MAX_DIGITS));
  let digits = Math.min(Math.max(3, Math.abs(value) < 1e15 ? Math.abs(value).toFixed(0).length : 0), MAX_DIGITS);
  while (distinct.some((rival) => rounded(rival, digits) === rounded(value, digits))) digits++;
  return String(rounded(value, digits));
});

export const byName = new Intl.Collator("en", { numeric: true }).compare;
export const ascending = (values) => Float64Array.from(values.filter((value) => value != null)).sort();

export const bytes = orDash((value) => {
  const power = Math.min(Math.floor(Math.log2(Math.max(value * 1.024, 1)) / 10), 5);
  return `${rounded(value / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power]}`;
});

export const duration = orDash((milliseconds) => {
  const seconds = Math.round(milliseconds / 1000), minutes = Math.floor(seconds / 60);
  if (seconds < 60) return milliseconds < 999.5 ? `${rounded(milliseconds)} ms` : `${rounded(milliseconds / 1000)} s`;
  const parts = minutes < 60 ? [[minutes, "min"], [seconds % 60, "s"]] : [[Math.floor(minutes / 60), "h"], [minutes % 60, "min"]];
  return parts.filter(([amount]) => amount).flat().join(" ");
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

/** For a search, in which case, spacing and the way that accents are encoded do not count. */
export const foldedText = (text) => text.toUpperCase().toLowerCase().replaceAll("ς", "σ").normalize("NFC").replace(/\s+/g, " ").trim();

export const shellLine = (words) => words.map((word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", `'"'"'`)}'`)).join(" ");

const LABEL_LENGTH = 160; // Where the server cuts one.
export const title = (node) => printable(node.label).replace(/\s+/g, " ") + (node.label.length < LABEL_LENGTH ? "" : "…") || (node.parent ? "checkpoint" : "start");
export const named = (node) => `node ${count(node.number)}`;

export const hasFailed = (facts) => Boolean(facts.failed) || facts.terminal === "errored";

export const marks = (facts) =>
  [facts.state !== "ready" && facts.state, facts.failed && "failed", facts.terminal, facts.pinned && "pinned", facts.link && "linked"].filter(Boolean);
