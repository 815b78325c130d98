// What was known of each node at an earlier moment, worked out from the tree's events.

const UPDATED = { reward: null, estimate: null, terminal: null, pinned: false };
const UNCHANGED = new Set();

const momentOf = ({ nodes, shown }) => nodes[shown.length]?.latest.created ?? Infinity;

export function rootThen(model) {
  const reroots = model.events.filter(({ type }) => type === "reroot");
  return reroots.length ? reroots.findLast(({ time }) => time < momentOf(model))?.node : model.tree.root;
}

/** Gives each shown node the facts that it had just before the next node was made, and the names of those changed `later`. */
export function rewind({ nodes, shown, byId, events }) {
  const until = momentOf({ nodes, shown });
  for (const node of shown) node.facts = { ...node.latest, total: 0, later: UNCHANGED };
  // Only what an event set is undone: a tree that was loaded from elsewhere may have no events for its past.
  for (const event of events) apply(event, byId, shown.length, true);
  for (const event of events) if (event.time < until) apply(event, byId, shown.length, false);
  for (const { type, time, node: id, data } of events) {
    const { index, facts } = (type === "update" && time >= until && byId.get(id)) || {};
    if (index < shown.length) facts.later = new Set([...facts.later, ...(data.changed ?? [])]);
  }
}

function apply({ type, node: id, data }, byId, count, undo) {
  const factsOf = (node) => (node?.index < count ? node.facts : {});
  const node = byId.get(id);
  if (type === "update") {
    for (const name in UPDATED) if (name in data) factsOf(node)[name] = undo ? UPDATED[name] : data[name];
    if (!undo && ("visits" in data || "total" in data)) {  // A regrade.
      const facts = factsOf(node);
      Object.assign(facts, { visits: data.visits ?? facts.visits, total: data.total ?? facts.total });
      facts.value = facts.visits ? facts.total / facts.visits : null;
    }
  } else if (type === "link") {
    factsOf(node).link = undo ? null : data.to;
  } else if (type === "prune" || type === "lost") {
    for (const each of data.nodes) factsOf(byId.get(each)).state = undo ? "ready" : type === "lost" ? type : "pruned";
  } else if (type === "backup") {
    const path = data.path?.map((each) => byId.get(each));
    let value = data.value;
    for (let at = path ? path.pop() : node; at; at = path ? path.pop() : at.parent, value *= data.discount) {
      const facts = factsOf(at);
      facts.visits = undo ? 0 : facts.visits + 1;
      facts.value = undo ? null : (facts.total += value) / facts.visits;
    }
  }
}
