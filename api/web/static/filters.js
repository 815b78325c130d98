// The search box and the filter beside it. Both are kept in the address.

import { fill, h, notify, select } from "./dom.js";
import { count, foldedText, hasFailed, title } from "./format.js";
import { isTransient, pointerReleased } from "./waiting.js";

const TYPING_MS = 200;
const REFRESH_MS = 2000;
const MIN_ID_PREFIX = 8; // Fewer digits would match by chance, where no id is on show.

export function filters({ source, model, address, signal }) {
  const kinds = {
    "All nodes": null,
    "Best path": (node) => model.bestPath.has(node),
    "With a reward": ({ facts }) => facts.reward !== null,
    Leaves: (node) => model.isLeaf(node),
    Ready: ({ facts }) => facts.state === "ready",
    Pruned: ({ facts }) => facts.state !== "ready",
    Failed: ({ facts }) => hasFailed(facts),
    Terminal: ({ facts }) => facts.terminal,
    Pinned: ({ facts }) => facts.pinned,
    Linked: ({ facts }) => facts.link,
  };
  const kept = Object.hasOwn(kinds, address.get("filter")) ? address.get("filter") : "All nodes";
  let kind = kinds[kept], found = null, timer = null, latest = { text: "", done: Promise.resolve(), leave: new AbortController() };
  const apply = () => model.filter(kind || found ? (node) => (!kind || kind(node)) && (!found || found(node)) : null);

  /** The page has every node's label and number. The rest of what it would show is searched where that is. */
  async function search(text, signal) {
    const wanted = foldedText(text), ids = new Set(wanted ? await source.matches(model.tree.id, text, signal) : []);
    await pointerReleased();
    signal.throwIfAborted();
    const inOutline = (node) => foldedText(title(node)).includes(wanted) || (wanted.length >= MIN_ID_PREFIX && node.id.startsWith(wanted)) || wanted.replaceAll(",", "") === `node ${node.number}`;
    const labelled = new WeakMap(), isLabelled = (node) => labelled.get(node.latest) ?? labelled.set(node.latest, inOutline(node)).get(node.latest);
    found = wanted ? (node) => ids.has(node.id) || isLabelled(node) : null;
    apply();
  }

  function searchNow() {
    clearTimeout(timer);
    timer = null;
    latest.leave.abort();
    address.keep({ find: box.value });
    const told = latest.retry, leave = new AbortController(), own = (latest = { text: box.value, leave, running: true });
    const failed = (error) => ((own.text = null), (own.retry = isTransient(error)), leave.signal.aborted || signal.aborted || told || notify(error.message, true));
    own.done = search(own.text, AbortSignal.any([leave.signal, signal])).catch(failed).finally(() => (own.running = false));
  }

  function searchIn(milliseconds) {
    clearTimeout(timer);
    timer = setTimeout(searchNow, milliseconds);
  }

  async function selectNext({ key }) {
    if (key !== "Enter") return;
    if (latest.text !== box.value) searchNow();
    const asked = latest;
    await asked.done;
    const matched = asked === latest && asked.text === box.value ? model.shown.filter((node) => node.matched) : [];
    if (matched.length) model.select(matched.find((node) => node.index > model.selected?.index) ?? matched[0]);
  }

  const label = "Search actions and output";
  const box = h("input", { type: "search", maxlength: 1000, placeholder: label, "aria-label": label, value: address.get("find"), oninput: () => searchIn(TYPING_MS), onkeydown: selectNext });
  const tally = h("output.tally");
  let searchedAt = model.cursor;
  const refresh = setInterval(() => box.value && !timer && !latest.running && (searchedAt !== model.cursor || latest.retry) && ((searchedAt = model.cursor), searchNow()), REFRESH_MS);
  signal.addEventListener("abort", () => clearInterval(refresh));
  model.on("facts", () => fill(tally, model.filtered && `${count(d3.sum(model.shown, (node) => node.matched))} of ${count(model.shown.length)}`));
  const focusBox = (event) => {
    if (event.key !== "/" || event.target.matches("input, textarea") || document.querySelector("dialog[open]")) return;
    event.preventDefault();
    box.focus();
  };
  addEventListener("keydown", focusBox, { signal });

  function choose(name) {
    address.keep({ filter: (kind = kinds[name]) && name });
    apply();
  }

  if (box.value) searchNow();
  queueMicrotask(() => kind && apply());
  return [box, tally, select("Filter", Object.keys(kinds).map((name) => [name, name]), kept, choose)];
}
