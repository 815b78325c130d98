// The search box and the filter beside it.

import { fill, h, notify, select } from "./dom.js";
import { count } from "./format.js";

const TYPING_MS = 200;
const REFRESH_MS = 2000;

export function filters({ source, model, signal }) {
  const kinds = {
    "All nodes": null,
    "Best path": (node) => model.bestPath.has(node),
    "With a reward": ({ facts }) => facts.reward !== null,
    Leaves: (node) => model.isLeaf(node),
    Ready: ({ facts }) => facts.state === "ready",
    Pruned: ({ facts }) => facts.state !== "ready",
    Failed: ({ facts }) => facts.failed,
    Terminal: ({ facts }) => facts.terminal,
    Pinned: ({ facts }) => facts.pinned,
    Linked: ({ facts }) => facts.link,
  };
  let kind = null, found = null, timer = null;
  const apply = () => model.filter(kind || found ? (node) => (!kind || kind(node)) && (!found || found.has(node.id)) : null);

  async function search() {
    const text = box.value;
    try {
      const ids = text ? new Set(await source.matches(model.tree.id, text)) : null;
      if (text !== box.value) return;
      found = ids;
      apply();
    } catch (error) {
      notify(error.message, true);
    }
    timer = null;
  }

  function searchIn(milliseconds) {
    clearTimeout(timer);
    timer = setTimeout(search, milliseconds);
  }

  function selectNext({ key }) {
    const matched = key === "Enter" ? model.shown.filter((node) => node.matched) : [];
    if (matched.length) model.select(matched.find((node) => node.index > model.selected?.index) ?? matched[0]);
  }

  const label = "Search actions and output";
  const box = h("input", { type: "search", maxlength: 1000, placeholder: label, "aria-label": label, oninput: () => searchIn(TYPING_MS), onkeydown: selectNext });
  const tally = h("output.tally");
  model.on("shape", () => box.value && !timer && searchIn(REFRESH_MS));
  model.on("facts", () => fill(tally, model.filtered && `${count(d3.sum(model.shown, (node) => node.matched))} of ${count(model.shown.length)}`));
  const focusBox = (event) => {
    if (event.key !== "/" || event.target.matches("input, textarea")) return;
    event.preventDefault();
    box.focus();
  };
  addEventListener("keydown", focusBox, { signal });
  const names = Object.fromEntries(Object.keys(kinds).map((name) => [name, name]));
  return [box, tally, select("Filter", names, (name) => ((kind = kinds[name]), apply()))];
}
