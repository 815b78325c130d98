// One tree, and how it is being looked at.

import { rewind } from "./rewind.js";

/** `latest` is the node's row of the outline. `facts` is that too or, in a replay, what was known then. */
class Node {
  children = [];
  collapsed = false;
  matched = true;
  y = NaN;
  room = 0;
  past = false;

  constructor(row, parent, index) {
    Object.assign(this, { id: row.id, depth: row.depth, label: row.label, parent, index, latest: row, facts: row });
    parent?.children.push(this);
  }
}

export function pathTo(node) {
  const path = [];
  for (; node; node = node.parent) path.push(node);
  return path.reverse();
}

/** Tells its listeners what changed: the tree's `shape`, any `facts`, or the `selection`. */
export class Model {
  nodes = [];
  byId = new Map();
  /** The nodes that exist at the moment that is shown, oldest first. */
  shown = [];
  selected = null;
  metric = "reward";
  #filter = null;
  #moment = null;
  #events = [];
  #listeners = [];

  on(changes, listener) {
    this.#listeners.push([changes.split(" "), listener]);
  }

  tell(...changes) {
    for (const [wanted, listener] of this.#listeners) if (wanted.some((each) => changes.includes(each))) listener();
  }

  get replaying() {
    return this.#moment !== null;
  }

  get filtered() {
    return this.#filter !== null;
  }

  isLeaf(node) {
    return !(node.children[0]?.index < this.shown.length);
  }

  absorb({ tree, cursor, whole, full_snapshot, columns }) {
    Object.assign(this, { tree, cursor, fullSnapshot: full_snapshot ?? this.fullSnapshot });
    const before = this.nodes.length, names = Object.keys(columns);
    if (whole && before) this.#keepOnly(new Set(columns.id));
    columns.id.forEach((id, at) => {
      const row = {};
      for (const name of names) row[name] = columns[name][at];
      const known = this.byId.get(id);
      if (known) return Object.assign(known, { latest: row, label: row.label });
      const node = new Node(row, this.byId.get(row.parent), this.nodes.length);
      this.nodes.push(node);
      this.byId.set(id, node);
    });
    const lostSelection = this.selected && !this.byId.has(this.selected.id);
    if (lostSelection) this.selected = null;
    this.#refresh((whole || this.nodes.length !== before) && "shape", lostSelection && "selection");
  }

  select(node) {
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
  replay(moment, events) {
    this.#moment = moment;
    this.#events = events;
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
    if (this.replaying) rewind(this, this.#events);
    this.best = d3.greatest(this.shown, (node) => node.facts.reward ?? NaN);
    this.bestPath = new Set(pathTo(this.best));
    for (const node of this.shown) node.matched = !this.#filter || Boolean(this.#filter(node));
    this.tell("facts", ...changes);
  }
}
