// What can be done to a node or a tree.

import { attempt, button, dialog, fill, h, notify } from "./dom.js";
import { bytes, plural } from "./format.js";

const EXPORTS = [
  ["html", "html", "Page", "This view as one file that works offline"],
  ["jsonl", "jsonl", "Tree JSONL", "A row for each node"],
  ["atif", "atif.jsonl", "ATIF", "A trajectory for each leaf"],
  ["preferences", "preferences.jsonl", "Preferences", "Pairs of siblings, chosen and rejected"],
  ["advantages", "advantages.jsonl", "Advantages", "Each step against its parent and its tree"],
  ["graphml", "graphml", "GraphML", "For networkx and Gephi"],
  ["dot", "dot", "DOT", "For Graphviz"],
];

export function expandForm({ source, model, sync }, node) {
  const line = h("input.code", { required: true, spellcheck: "false", autocapitalize: "off", "aria-label": "Command", placeholder: "Run a command in a new child" });
  const onsubmit = attempt(async () => {
    const child = await source.expand(node.id, line.value);
    await sync();
    if (model.selected !== node) return;
    if (model.replaying) model.replay(null);
    model.select(model.byId.get(child.id));
    document.querySelector(".expand input")?.focus();
  });
  return h("form.row.expand", { onsubmit }, line, h("button.primary", "Expand"));
}

export function nodeButtons(context, node) {
  const { source, model, sync } = context;
  const terminal = button("Terminal", () => openTerminal(source, node));
  const pin = button("", attempt(() => source.pin(node.id, !node.latest.pinned).then(sync)));
  const prune = button("Prune…", attempt(() => confirmPrune(context, node)));
  const collapse = button("", () => model.collapse(node));
  const link = h("a.button", { href: `#${new URLSearchParams({ tree: model.tree.id, node: node.id })}`, onclick: attempt(copyLink) }, "Copy link");

  async function copyLink() {
    history.replaceState(null, "", link.href);
    if (!navigator.clipboard) return notify("The link is in the address bar.");
    await navigator.clipboard.writeText(link.href);
    notify("Copied a link to this node.");
  }

  function update() {
    terminal.disabled = pin.disabled = node.latest.state !== "ready";
    fill(pin, node.latest.pinned ? "Unpin" : "Pin");
    fill(collapse, node.collapsed ? "Unfold" : "Collapse").hidden = !node.children.length;
  }

  return { element: h("div.buttons", source.writable && [terminal, pin, prune], collapse, link), update };
}

async function confirmPrune({ source, sync }, node) {
  const plan = await source.prune(node.id, true);
  if (!plan.nodes) return notify("Nothing here can be pruned: each snapshot is pinned, under a sandbox or gone already.");
  const prune = attempt(async () => {
    const done = await source.prune(node.id, false).finally(() => box.close());
    notify(`Pruned ${plural(done.nodes, "node")}, which freed ${bytes(done.bytes_freed)}.`);
    await sync();
  });
  const box = dialog(
    "dialog.card",
    "Prune",
    h("h2", `Prune ${plural(plan.nodes, "node")}?`),
    h("p", "This frees ", h("b", bytes(plan.bytes_freed)), ". The records stay, but the snapshots of this node and those below it can never be forked again. Pinned nodes are kept."),
    h("div.buttons", button("Cancel", () => box.close()), button("Prune", prune, { class: "danger" })),
  );
}

function openTerminal(source, node) {
  const frame = h("iframe", { src: "static/terminal.html", title: "Terminal" });
  frame.terminal = { node: node.id, token: source.session.token };
  const note = h("span", "A fork of ", h("code", node.id), ". Nothing that you do here is kept.");
  const box = dialog("dialog.terminal", "Terminal", h("div.row", note, button("Close (Shift+Esc)", () => box.close())), frame);
  frame.focus();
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
