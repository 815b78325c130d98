// Painting the graph. The work is bounded by the size of the view, however many nodes there are.

import { drawMark } from "./colours.js";
import { title } from "./format.js";
import { pathTo } from "./model.js";

const CELL = 3;
const MARGIN = 20;
const LINE = 12;
const DIMMED = 0.18;
const MANY_FOUND = 1000;
const EDGES_PER_STROKE = 32; // One huge path is far slower to smooth than many small ones.

/** Returns the spots at which it put nodes. */
export function paint({ canvas, surface, camera, model, colours, shading }, columns) {
  const { clientWidth: width, clientHeight: height } = surface, pen = canvas.getContext("2d");
  const size = { width: Math.round(width * devicePixelRatio), height: Math.round(height * devicePixelRatio) };
  if (canvas.width !== size.width || canvas.height !== size.height) Object.assign(canvas, size);
  pen.reset();
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.lineCap = pen.lineJoin = "round";

  const exists = (node) => model.exists(node) && !Number.isNaN(node.y);
  const scene = { pen, camera, model, colours, width, height, bend: Math.min(camera.x.scale * (camera.x.scale < 70 ? 1 : 0.25), 70) };
  const { spots, passing } = survey(scene, columns, shading.shade);
  const edges = [...spots.map((spot) => spot.node), ...passing];
  const faded = (node) => !node.matched || node.facts.state !== "ready";
  drawEdges(scene, edges.filter(faded), colours.faint, 1);
  drawEdges(scene, edges.filter((node) => !faded(node)), colours.edge, spots.length > 1000 ? 1 : 1.25);
  drawLinks(scene, model.shown.filter((node) => node.facts.link && exists(node) && exists(model.byId.get(node.facts.link))));
  drawEdges(scene, pathTo(model.selected).filter(exists), colours.accent, 2);
  drawEdges(scene, [...model.bestPath].filter(exists), colours.best, 3);

  const foundRadius = d3.sum(spots, ({ node }) => standsOut(model, node)) > MANY_FOUND ? 3 : 5;
  const radius = (node) => {
    const fitting = (rows) => 0.38 * Math.min(rows * camera.y.scale, camera.x.scale);
    const least = model.bestPath.has(node) && camera.x.scale > 10 ? 5 : 1.7;
    return Math.max(Math.min(fitting(1), 6), Math.min(fitting(node.room), 3), least, standsOut(model, node) ? foundRadius : 0);
  };
  spots.sort((a, b) => a.rank - b.rank);
  drawLabels(scene, spots, radius);
  for (const { node, x, y, shade } of spots) {
    pen.globalAlpha = node.matched || model.doomed.has(node) ? 1 : DIMMED;
    drawMark(pen, x, y, radius(node), node.facts, colours[shading.ramp][shade] ?? (standsOut(model, node) ? colours.muted : colours.unscored), colours);
    if (model.doomed.has(node)) drawRing(pen, x, y, radius(node) + 3.5, colours.danger);
  }
  return spots;
}

/** However crowded the graph, what a filter finds and what a prune would take are large enough to see. */
const standsOut = (model, node) => (model.filtered && node.matched) || model.doomed.has(node);

function drawRing(pen, x, y, radius, strokeStyle) {
  Object.assign(pen, { strokeStyle, lineWidth: 2 }).beginPath();
  pen.arc(x, y, radius, 0, 2 * Math.PI);
  pen.stroke();
}

/** One spot for each small cell of the view, taken by its most telling node; and the nodes whose edges only pass through. */
function survey({ camera: { x: across, y: down }, model, width, height }, columns, shadeOf) {
  const cells = new Map(), passing = [], existing = model.shown.length;
  const first = Math.max(Math.floor(-across.offset / across.scale), 0), last = Math.ceil((width - across.offset) / across.scale);
  for (const column of columns.slice(first, Math.max(last + 1, 0))) {
    const x = across.at(column[0].depth);
    for (const node of column) {
      if (node.index >= existing) continue;
      const y = down.at(node.y);
      if (y < -MARGIN || y > height + MARGIN) {
        const from = down.at(node.parent?.y), siblings = node.parent?.children;
        const crosses = y < 0 ? from > 0 : from < height, near = down.scale > CELL && y > -height && y < 2 * height;
        if (crosses && (near || node === siblings[0] || node === siblings.at(-1))) passing.push(node);
        continue;
      }
      const cell = Math.floor(x / CELL) * 65536 + Math.floor((y + MARGIN) / CELL), shade = shadeOf(node.facts);
      const rank = shade + (model.doomed.has(node) ? 800 : 0) + (node.matched ? 400 : 0) + (model.bestPath.has(node) ? 200 : 0) + (node.facts.pinned ? 100 : 0);
      if (!(cells.get(cell)?.rank >= rank)) cells.set(cell, { node, x, y, left: x, shade, rank });
    }
  }
  return { spots: [...cells.values()], passing };
}

function drawEdges({ pen, camera, bend, width }, nodes, strokeStyle, lineWidth) {
  Object.assign(pen, { strokeStyle, lineWidth });
  for (let at = 0; at < nodes.length; at += EDGES_PER_STROKE) {
    pen.beginPath();
    for (const node of nodes.slice(at, at + EDGES_PER_STROKE)) {
      if (!node.parent) continue;
      const [left, from] = camera.point(node.parent), [right, to] = camera.point(node);
      if (right < 0 || left > width) continue;
      pen.moveTo(left, from);
      if (bend > 8) pen.bezierCurveTo(left + bend * 0.6, from, left + bend * 0.3, to, left + bend, to);
      pen.lineTo(right, to);
    }
    pen.stroke();
  }
}

function drawLinks({ pen, camera, model, colours, width, height }, nodes) {
  const inView = ([x, y]) => x >= 0 && x <= width && y >= 0 && y <= height;
  const links = nodes.map((node) => [node, model.byId.get(node.facts.link)].map((end) => camera.point(end))).filter((ends) => ends.some(inView));
  const crowded = links.length > 200;
  pen.save();
  Object.assign(pen, { strokeStyle: colours.link, lineWidth: 1.3, globalAlpha: crowded ? 0.25 : 0.9 });
  pen.setLineDash([4, 5]);
  for (const [[x, y], [toX, toY]] of links.filter((_, at) => at % Math.ceil(links.length / 200) === 0)) {
    pen.beginPath();
    pen.moveTo(x, y);
    pen.quadraticCurveTo(Math.max(x, toX) + Math.min(Math.abs(toY - y) / 2, 70) + 12, (y + toY) / 2 + (y === toY ? 30 : 0), toX, toY);
    pen.stroke();
  }
  pen.restore();
}

function withoutMiddle(text, length) {
  const end = Math.floor(length / 3);
  return `${text.slice(0, length - end - 1)}…${text.slice(-end)}`.toWellFormed();
}

/** An action is written on the edge that it made, and a leaf's reward after the leaf, wherever there is room. */
function drawLabels({ pen, camera, model, colours, bend }, spots, radius) {
  Object.assign(pen, { font: `11px ${colours.mono}`, textBaseline: "middle" });
  const letter = pen.measureText("0").width, letters = Math.floor((camera.x.scale - bend - 18) / letter);
  const spacious = camera.y.scale >= LINE && camera.x.scale >= 70;
  const write = (text, x, y, colour) => {
    pen.fillStyle = colours.canvas;
    pen.fillRect(x - 3, y - LINE / 2, text.length * letter + 6, LINE);
    pen.fillStyle = colour;
    pen.fillText(text, x, y + 0.5, text.length * letter + 1);
  };
  for (const spot of spots) {
    const { node, x, y } = spot, best = model.bestPath.has(node), gap = radius(node) + (node.facts.pinned ? 9 : 6);
    const prominent = best || node === model.selected, roomy = node.room * camera.y.scale >= LINE;
    const ink = !node.matched ? colours.faint : prominent ? colours.text : colours.muted;
    const scored = node.facts.reward !== null && (node === model.best || (spacious && !node.past));
    if (node.collapsed) write(`+${node.children.length}`, x + gap + 4, y, colours.accent);
    else if (scored && model.isLeaf(node)) write(model.text("reward", node.facts.reward), x + gap + 4, y, ink);
    if (!node.parent || letters < 6 || !(prominent || roomy)) continue;
    const whole = title(node), text = whole.length > letters ? withoutMiddle(whole, letters) : whole;
    spot.left = x - gap - text.length * letter;
    write(text, spot.left, y, ink);
  }
}
