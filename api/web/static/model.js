// One tree, and how it is being looked at.

import { METRICS } from "./colours.js";
import { ascending } from "./format.js";
import { rewind, rootThen } from "./rewind.js";

/** `latest` is the node's row of the outline. `facts` is that too or, in a replay, what was known then. */
class Node {
  children = [];
  collapsed = false;
  matched = true;
  y = NaN;
  room = 0;
  past = false;

  /** Its `number` is its place among all that the tree has made, and its `index` among those that are left. */
  constructor(row, parent, index, number) {
    Object.assign(this, { id: row.id, depth: row.depth, label: row.label, parent, index, number, latest: row, facts: row });
    parent?.children.push(this);
  }
}

export function pathTo(node) {
  const path = [];
  for (; node; node = node.parent) path.push(node);
  return path.reverse();
}

/** As in the `advantages` export: a node's mean outcome less its parent's. An outcome is a reward with none below it. */
function addAdvantages(nodes) {
  const outcomes = new Float64Array(nodes.length), totals = new Float64Array(nodes.length), mean = ({ index }) => totals[index] / outcomes[index];
  for (const { index, parent, facts } of nodes.toReversed()) {
    if (!outcomes[index] && facts.reward !== null) [outcomes[index], totals[index]] = [1, facts.reward];
    if (parent) (outcomes[parent.index] += outcomes[index]), (totals[parent.index] += totals[index]);
  }
  for (const node of nodes) {
    const advantage = node.parent && outcomes[node.index] ? mean(node) - mean(node.parent) : null;
    node.facts.advantage = advantage && (Math.abs(advantage) < 1e-12 * Math.abs(mean(node)) ? 0 : advantage); // Rounding alone is none.
  }
}

/** Tells its listeners what changed: the tree's `shape`, any `facts`, the `selection`, or the `comparison`. */
export class Model {
  nodes = [];
  byId = new Map();
  /** The nodes that exist at the moment that is shown, oldest first. */
  shown = [];
  selected = null;
  /** The node that the selected one is compared with, and whether the next one picked is to be that. */
  other = null;
  choosing = false;
  /** Those that a prune is about to take. */
  doomed = new Set();
  deleted = false;
  metric = "reward";
  events = [];
  #filter = null;
  #moment = null;
  #listeners = new Set();
  #sorted = {};

  on(changes, listener, signal) {
    const entry = [changes.split(" "), listener];
    this.#listeners.add(entry);
    signal?.addEventListener("abort", () => this.#listeners.delete(entry));
  }

  tell(...changes) {
    for (const entry of [...this.#listeners]) if (this.#listeners.has(entry) && entry[0].some((each) => changes.includes(each))) entry[1]();
  }

  get replaying() {
    return this.#moment !== null;
  }

  get filtered() {
    return this.#filter !== null;
  }

  get root() {
    const root = this.byId.get(this.replaying ? rootThen(this) : this.tree.root);
    return this.exists(root) ? root : this.nodes[0];
  }

  exists(node) {
    return node?.index < this.shown.length;
  }

  /** Milliseconds from the tree's start to the node's making. */
  elapsed(node) {
    return (node.latest.created - this.nodes[0].latest.created) * 1000;
  }

  /** No two different values of a metric get the same text. */
  text(metric, value) {
    const { text, exact } = METRICS[metric];
    return exact ? text(value, (this.#sorted[metric] ??= ascending(this.shown.map(({ facts }) => facts[metric])))) : text(value);
  }

  isLeaf(node) {
    return !(node.children[0]?.index < this.shown.length);
  }

  absorb({ tree, cursor, whole, numbers, full_snapshot, columns }) {
    let made = this.tree?.spent.nodes;
    Object.assign(this, { tree, cursor, fullSnapshot: full_snapshot ?? this.fullSnapshot });
    const before = this.nodes.length, names = Object.keys(columns);
    if (whole && before) this.#keepOnly(new Set(columns.id));
    columns.id.forEach((id, at) => {
      const row = {};
      for (const name of names) row[name] = columns[name][at];
      const known = this.byId.get(id);
      if (known) return Object.assign(known, { latest: row, label: row.label });
      const node = new Node(row, this.byId.get(row.parent), this.nodes.length, whole ? (numbers?.[at] ?? at) : ++made);
      this.nodes.push(node);
      this.byId.set(id, node);
    });
    const lostSelection = this.selected && !this.byId.has(this.selected.id);
    const lostOther = this.other && (lostSelection || !this.byId.has(this.other.id));
    if (lostSelection) [this.selected, this.choosing] = [null, false];
    if (lostOther) this.other = null;
    this.#refresh((whole || this.nodes.length !== before) && "shape", lostSelection && "selection", lostOther && "comparison");
  }

  /** For a click, which with Shift compares the node with the selected one. */
  pick(node, { shiftKey }) {
    if ((this.choosing || shiftKey) && this.selected && node !== this.selected) this.compare(node);
    else this.select(node);
  }

  compare(other, choosing = false) {
    Object.assign(this, { other, choosing });
    this.tell("comparison");
  }

  markDoomed(nodes) {
    this.doomed = new Set(nodes);
    this.tell("facts");
  }

  select(node) {
    if (this.other || this.choosing) this.compare(null);
    if (node === this.selected) return;
    const hiding = pathTo(node?.parent).filter((above) => above.collapsed);
    for (const above of hiding) above.collapsed = false;
    if (hiding.length) this.tell("shape");
    this.selected = node;
    this.tell("selection");
  }

  collapse(node) {
    node.collapsed = !node.collapsed && node.children.length > 0;
    this.tell("shape");
  }

  filter(test) {
    this.#filter = test;
    this.#refresh();
  }

  /** Shows the search as it was when it had `moment` nodes. Null goes back to the present. */
  replay(moment) {
    this.#moment = moment;
    this.#refresh();
  }

  #keepOnly(ids) {
    for (const id of this.byId.keys()) if (!ids.has(id)) this.byId.delete(id);
    this.nodes = [...this.byId.values()];
    this.nodes.forEach((node, index) => Object.assign(node, { index, children: node.children.filter((child) => ids.has(child.id)) }));
  }

  #refresh(...changes) {
    this.shown = this.nodes.slice(0, this.#moment ?? Infinity);
    for (const node of this.nodes) node.facts = node.latest;
    if (this.replaying) rewind(this);
    this.#sorted = {};
    addAdvantages(this.shown);
    this.best = d3.greatest(this.shown, (node) => node.facts.reward ?? NaN);
    this.bestPath = new Set(pathTo(this.best));
    for (const node of this.shown) node.matched = !this.#filter || Boolean(this.#filter(node));
    this.tell("facts", ...changes);
  }
}
