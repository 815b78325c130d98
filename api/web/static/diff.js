// The files that differ between two nodes.

import { h, load, state } from "./dom.js";
import { count, printable } from "./format.js";
import { text } from "./transcript.js";

const MOST_FILES = 500;
const MOST_COLOURED_LINES = 3000;
const LINES = [[/^[a-z/]/, "span.file"], [/^@@/, "span.hunk"], [/^\+/, "span.added"], [/^-/, "span.removed"], [/^/, "span"]];

export function diffTab({ source, model }, node) {
  const result = h("div"), others = { parent: node.parent, root: model.nodes[0], best: model.best };
  const against = h("input", { list: "other-nodes", required: true, "aria-label": "Compare with", placeholder: "parent, root, best or a node's id", value: node.parent ? "parent" : "" });

  function compare(event) {
    event?.preventDefault();
    const name = against.value.trim(), other = Object.hasOwn(others, name) ? others[name]?.id : name;
    load(result, "Comparing the two machines…", async () => (other ? changes(await source.diff(node.id, other)) : state("Name a node to compare with.")));
  }

  compare();
  const names = h("datalist", { id: "other-nodes" }, Object.keys(others).map((value) => h("option", { value })));
  return [h("form.row", { onsubmit: compare }, against, names, h("button", "Compare")), result];
}

/** Git names each file four times. */
function withShortHeaders(patch) {
  let inHeader = false;
  return patch.split("\n").flatMap((line) => {
    inHeader = line.startsWith("diff ") || (inHeader && !line.startsWith("@@"));
    return inHeader && /^[-+]/.test(line) ? [] : line.replace(/^diff --git a(\S+) b\1$/, "$1");
  });
}

function changes({ files, patch, truncated }) {
  if (!files.length) return state("No file differs.");
  const item = ({ path, status, binary }) => h("li", h("span.badge", { "data-kind": status }, status), h("code", printable(path)), binary && h("small", "binary"));
  const lines = withShortHeaders(patch), line = (each) => h(LINES.find(([pattern]) => pattern.test(each))[1], `${printable(each)}\n`);
  return [
    h("ul.files", files.slice(0, MOST_FILES).map(item), files.length > MOST_FILES && h("li", `and ${count(files.length - MOST_FILES)} more`)),
    patch ? (lines.length > MOST_COLOURED_LINES ? text(patch) : h("pre.patch", lines.map(line))) : null,
    truncated && h("p.note", "The difference is too large to show whole."),
  ];
}
