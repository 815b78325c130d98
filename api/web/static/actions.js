// What can be done to a node or a tree.

import { linkTo } from "./address.js";
import { attempt, button, dialog, h, notify } from "./dom.js";
import { named } from "./format.js";
import { confirmPrune } from "./prune.js";

const KEYS = { Enter: "\r", Backspace: "\x7f", Tab: "\t" };
const EXPORTS = [
  ["html", "html", "Page", "This view as one file that works offline"],
  ["jsonl", "jsonl", "Tree JSONL", "A row for each node"],
  ["atif", "atif.jsonl", "ATIF", "A trajectory for each leaf"],
  ["preferences", "preferences.jsonl", "Preferences", "Pairs of siblings, chosen and rejected"],
  ["advantages", "advantages.jsonl", "Advantages", "Each step against its parent and its tree"],
  ["graphml", "graphml", "GraphML", "For networkx and Gephi"],
  ["dot", "dot", "DOT", "For Graphviz"],
];

export function nodeButtons(context, node) {
  const { source, model, sync } = context;
  const terminal = button("Terminal", () => openTerminal(source, node));
  const pin = button("", attempt(() => source.pin(node.id, !node.latest.pinned).then(sync)));
  const prune = button("Prune…", attempt(() => confirmPrune(context, node)));
  const collapse = button("", () => model.collapse(node));
  const compare = button("Compare…", () => model.compare(null, !model.choosing));
  const link = h("a.button", { href: linkTo({ tree: model.tree.id, node: node.id }), onclick: attempt(copyLink) }, "Copy link");

  async function copyLink() {
    context.address.keep({ node: node.id });
    if (!navigator.clipboard) return notify("The link is in the address bar.");
    await navigator.clipboard.writeText(location.href);
    notify("Copied a link to this node.");
  }

  function update() {
    terminal.disabled = pin.disabled = node.latest.state !== "ready" || model.deleted;
    prune.disabled = model.deleted;
    compare.disabled = !model.exists(node) || model.shown.length < 2;
    pin.textContent = node.latest.pinned ? "Unpin" : "Pin";
    collapse.textContent = node.collapsed ? "Unfold" : "Collapse";
    collapse.hidden = !node.children.length;
  }

  return { element: h("div.buttons", compare, source.writable && [terminal, pin, prune], collapse, link), update };
}

function openTerminal(source, node) {
  const frame = h("iframe", { src: "static/terminal.html", title: "Terminal" });
  frame.terminal = { node: node.id, token: source.session.token, early: "" };
  const note = h("span", `A fork of ${named(node)}. Nothing that you do here is kept.`);
  const box = dialog("dialog.terminal", "Terminal", h("div.row", note, button("Close (Shift+Esc)", () => box.close())), frame);

  // Until the frame has loaded and taken the focus, it is the dialog that gets what is typed.
  function keepEarly(event, text) {
    if (frame.terminal.early === null || !text) return;
    event.preventDefault();
    frame.terminal.early += text;
  }

  const typed = ({ key, ctrlKey, metaKey }) => (ctrlKey || metaKey ? null : [...key].length === 1 ? key : KEYS[key]);
  box.addEventListener("click", () => box.open && frame.contentWindow.focus());
  box.addEventListener("keydown", (event) => keepEarly(event, typed(event)));
  box.addEventListener("paste", (event) => keepEarly(event, event.clipboardData.getData("text").replace(/\r?\n/g, "\r")));
}

export function exportButton({ source, model }) {
  const choice = ([format, ending, name, purpose]) => {
    const download = async () => {
      const file = await source.export(model.tree.id, format);
      if (!file.size) return notify("That export is empty: it needs nodes whose rewards tell them apart.", true);
      const href = URL.createObjectURL(new Blob([file], { type: "application/octet-stream" }));
      h("a", { href, download: `${model.tree.name}.${ending}` }).click();
      setTimeout(() => URL.revokeObjectURL(href), 60_000);
    };
    return button([h("b", name), h("small", purpose)], attempt(() => download().finally(() => box.close())));
  };
  let box;
  return button("Export…", () => (box = dialog("dialog.card.exports", "Export", h("h2", "Export"), EXPORTS.map(choice), button("Cancel", () => box.close()))));
}
