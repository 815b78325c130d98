// The project's trees as short rows, kept up to date, and what the lists of them share.

import { linkTo } from "./address.js";
import { ends, h } from "./dom.js";
import { foldedText, printable } from "./format.js";
import { poll } from "./poll.js";
import { pointerReleased } from "./waiting.js";

const REFRESH_MS = 2000;
const WHOLE_EVERY_MS = 120_000; // Only a whole list has what other servers have stored.
const SLACK_SECONDS = 5; // A change is timed a little before it can be read.

/** Those of one run, or all. `trees` has the last active first, and `onChange` hears of every later answer. */
export async function watchTrees({ source, signal }, run, onChange) {
  const watched = { trees: [], runs: [] };
  let known = new Map(), time = 0, wholeAt = -Infinity;

  async function fetchChanges(signal) {
    const whole = performance.now() - wholeAt > WHOLE_EVERY_MS;
    const reply = await source.overview(run, whole ? 0 : time - SLACK_SECONDS, signal);
    if (whole) [known, wholeAt] = [new Map(), performance.now()];
    for (const row of reply.rows) known.set(row.id, row);
    [time, watched.runs] = [reply.time, reply.runs];
    if (d3.sum(known.values(), (row) => !row.elsewhere) === reply.count || whole) return;
    wholeAt = -Infinity; // Some are gone.
    await fetchChanges(signal);
  }

  async function update(signal) {
    await fetchChanges(signal);
    await pointerReleased();
    watched.trees = [...known.values()].sort((a, b) => b.updated - a.updated);
  }

  await update(signal);
  signal.throwIfAborted();
  watched.status = poll((signal) => update(signal).then(onChange), REFRESH_MS, signal).element;
  return watched;
}

export const nameLink = (text, fields) => h("a", { href: linkTo(fields), "aria-label": printable(text) }, ends(printable(text)));

/** A box whose words must all be among a row's texts. What it holds is kept in the address. */
export function textFilter(address, label, placeholder, onChange) {
  const oninput = () => (address.keep({ find: element.value }), onChange());
  const element = h("input", { type: "search", placeholder, "aria-label": label, value: address.get("find"), oninput });

  function among(rows, textsOf) {
    const words = foldedText(element.value).split(" ").filter(Boolean);
    const holdsAll = (text) => words.every((word) => text.includes(word));
    return words.length ? rows.filter((row) => holdsAll(foldedText(textsOf(row).join(" ")))) : rows;
  }

  return { element, among };
}

export const totals = (figures) => figures.filter(Boolean).map(([name, value, note]) => h("div.card", h("dt", name), h("dd", h("b", value), h("small", note))));
