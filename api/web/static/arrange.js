// Where each node goes.

/**
 * Lays out a tidy tree, and returns its nodes by depth, top to bottom. Each gets its `y` in rows (NaN under a collapsed
 * node), the `room` to its nearest neighbour, and whether a neighbour's edges run `past` its right side.
 */
export function arrange(nodes) {
  const root = d3.hierarchy(nodes[0], (node) => (node.collapsed ? null : node.children));
  d3.tree().nodeSize([1, 1]).separation((a, b) => (a.parent === b.parent ? 1 : 1.3))(root);
  for (const node of nodes) node.y = NaN;
  const columns = [];
  for (const { data: node, x, depth } of root) {
    const column = (columns[depth] ??= []), above = column.at(-1);
    node.y = x;
    node.past = false;
    node.room = above ? x - above.y : Infinity;
    if (above) above.room = Math.min(above.room, node.room);
    column.push(node);
  }
  for (const column of columns) {
    column.forEach(({ children }, at) => {
      for (let up = at - 1; column[up]?.y > children[0]?.y - 0.5; up--) column[up].past = true;
      for (let down = at + 1; column[down]?.y < children.at(-1)?.y + 0.5; down++) column[down].past = true;
    });
  }
  return columns;
}
