// A small line chart that stretches to its box, with the range of each axis at its ends.

import { h } from "./dom.js";

const SIZE = 100;
const MOST_POINTS = 400;

/** Each of `lines` has its `points`, a `kind` that colours it, and perhaps a `name` and `steps`. */
export function plot({ lines, x: [left, right], xText, yText, zero, bare, empty }) {
  const drawn = lines.filter((line) => line.points.length).map((line) => ({ ...line, points: thin(line.points) }));
  let [low, high] = d3.extent(drawn.flatMap((line) => line.points), (point) => point[1]);
  if (low === undefined) return h("div.plot.state", empty);
  if (zero) low = 0;
  const across = (x) => (right > left ? (SIZE * (x - left)) / (right - left) : SIZE);
  const down = (y) => SIZE * (high > low ? (high - y) / (high - low) : Number(high === 0));
  const paths = drawn.map(({ points, kind, steps }) => {
    const moves = points.map(([x, y]) => (steps ? `H${across(x)}V${down(y)}` : `L${across(x)},${down(y)}`)).join("");
    const [x, y] = points[0];
    const area = kind !== "baseline" && h(`path.area.${kind}`, { d: `M${across(x)},${SIZE}${moves}V${SIZE}` });
    return [area, h(`path.${kind}`, { d: `M${across(x)},${down(y)}${moves}` })];
  });
  const names = drawn.filter((line) => line.name).map(({ name, kind }) => h(`span.${kind}`, `${kind === "baseline" ? "┅" : "━"} ${name}`));
  return h(
    "div.plot",
    h("div.y", h("span", yText(high)), h("span", yText(low))),
    h("svg", { viewBox: `0 0 ${SIZE} ${SIZE}`, preserveAspectRatio: "none", "aria-hidden": "true" }, paths),
    names.length ? h("div.x.names", names) : !bare && h("div.x", h("span", xText(left)), h("span", xText(right))),
  );
}

/** Keeps the lowest and the highest of each run of points, so that no spike is lost. */
function thin(points) {
  if (points.length <= MOST_POINTS) return points;
  const run = Math.ceil((2 * points.length) / MOST_POINTS);
  return d3.range(0, points.length, run).flatMap((at) => {
    const part = points.slice(at, at + run), height = (point) => point[1];
    return [d3.least(part, height), d3.greatest(part, height)].sort((a, b) => a[0] - b[0]);
  });
}
