// A line chart with ticks, which tells the values under the pointer and lets a point be picked.

import { fill, h } from "./dom.js";

const MAX_POINTS = 400;
const MAX_DOTS = 60;
const LETTER = 6.4;
const MARGIN = { top: 7, right: 10, bottom: 18 };
const SECONDS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200];

export const wholeTicks = (low, high, most) => d3.ticks(low, high, Math.min(most, Math.max(high - low, 1))).filter(Number.isInteger);

export function byteTicks(low, high, most) {
  const unit = 1024 ** Math.floor(Math.log2(Math.max(high, 1)) / 10);
  return d3.ticks(low / unit, high / unit, most).map((tick) => tick * unit);
}

export function timeTicks(low, high, most) {
  const least = (high - low) / most, step = 1000 * (SECONDS.find((seconds) => 1000 * seconds >= least) ?? 86400 * Math.ceil(least / 864e5));
  return least < 500 ? d3.ticks(low, high, most) : d3.range(Math.ceil(low / step) * step, high + 1, step);
}

/**
 * `show` takes a `title`, and perhaps a `headline` and a `note`; the axes `x` and `y`; `lines`; and `describe(point)`,
 * `onpick(point)` and `isMarked(point)`. An axis has `text`, and perhaps `range`, `zero`, `ticks` and `name`. A line has
 * `points` in the order of x and a `kind` that colours it, and perhaps `name`, `dots`, or `steps` with `from` and `to`.
 */
export class Chart {
  #spec;
  #place;
  #pointer = null;

  constructor() {
    this.caption = h("figcaption");
    this.svg = h("svg", { role: "img" });
    this.cursor = h("g.cursor");
    this.tip = h("div.tip", { hidden: true });
    this.key = h("div.key");
    const onpointermove = (event) => this.#hover(d3.pointer(event, this.svg));
    const onclick = (event) => {
      const found = this.#nearest(d3.pointer(event, this.svg));
      if (found) this.#spec.onpick?.(found.point, event);
    };
    this.area = h("div.plot", { onpointermove, onpointerleave: () => this.#hover(null), onclick }, this.svg, this.tip);
    this.element = h("figure", this.caption, this.area, this.key);
    new ResizeObserver(() => this.#spec && this.#draw()).observe(this.area);
  }

  show(spec) {
    this.#spec = spec;
    this.caption.title = spec.note ?? "";
    this.svg.ariaLabel = [spec.title, spec.headline, spec.note].filter(Boolean).join(". ");
    this.area.classList.toggle("pointing", Boolean(spec.onpick));
    fill(this.caption, h("span", spec.title), h("b", spec.headline));
    const names = spec.lines.filter((line) => line.name).map(({ name, kind }) => h(`span.${kind}`, `${kind === "baseline" ? "┅" : "━"} ${name}`));
    fill(this.key, spec.remark && h("span.remark", spec.remark), names, spec.x.name && h("span", spec.x.name));
    this.#draw();
  }

  #draw() {
    const { lines, x, y, empty, isMarked } = this.#spec, { clientWidth: width, clientHeight: height } = this.area;
    const drawn = lines.filter((line) => line.points.length).map((line) => ({ ...line, few: thin(line.points) })), points = drawn.flatMap((line) => line.few);
    this.#place = null;
    if (!width || !points.length) return fill(this.svg, h("text", { x: width / 2, y: height / 2, "text-anchor": "middle" }, empty)), this.#hover(null);
    const bottom = height - MARGIN.bottom, rows = axis(y, points, 1, Math.max(2, Math.floor(bottom / 38)));
    const left = 8 + LETTER * d3.max(rows.ticks, (tick) => y.text(tick).length);
    const columns = axis(x, points, 0, Math.max(2, Math.floor((width - left) / 85)));
    const across = scale(columns.range, left, width - MARGIN.right), down = scale(rows.range, bottom, MARGIN.top);
    this.#place = ([x, y]) => [across(x), down(y)];

    const dot = (point, radius) => h("circle", { cx: across(point[0]), cy: down(point[1]), r: radius });
    const trace = ({ few, points, kind, steps, dots, from = few[0], to }) => {
      const moves = few.map(([x, y]) => (steps ? `H${across(x)}V${down(y)}` : `L${across(x)},${down(y)}`)).join("") + (to == null ? "" : `H${across(to)}`);
      const marked = isMarked && kind !== "baseline" && points.find(isMarked);
      const spots = (dots || few.length === 1) && few.length <= MAX_DOTS && few.map((point) => dot(point, 2.5));
      return h(`g.${kind}`, h("path", { d: `M${this.#place(from)}${moves}` }), spots, marked && h("g.marked", dot(marked, 4.5)));
    };
    const row = (tick) => [h("line", { x1: left, x2: width - MARGIN.right, y1: down(tick), y2: down(tick) }), h("text", { x: left - 6, y: down(tick) + 3.5, "text-anchor": "end" }, y.text(tick))];
    const column = (tick) => {
      const half = (LETTER * x.text(tick).length) / 2, middle = Math.min(Math.max(across(tick), half), width - half);
      return [h("line", { x1: across(tick), x2: across(tick), y1: bottom, y2: bottom + 4 }), h("text", { x: middle, y: height - 3, "text-anchor": "middle" }, x.text(tick))];
    };
    const base = h("line", { x1: left, x2: width - MARGIN.right, y1: bottom, y2: bottom });
    fill(this.svg, h("g.ticks.y", rows.ticks.map(row)), h("g.ticks.x", base, columns.ticks.map(column)), drawn.map(trace), this.cursor);
    this.#hover(this.#pointer);
  }

  /** How far apart two places are across counts for more, so that the pointer need not follow the line. */
  #nearest([x, y]) {
    if (!this.#place) return null;
    const all = this.#spec.lines.flatMap((line) => {
      const at = d3.bisector((point) => this.#place(point)[0]).center(line.points, x);
      return line.points.slice(Math.max(at - 50, 0), at + 50).map((point) => ({ line, point, place: this.#place(point) }));
    });
    return d3.least(all, ({ place }) => Math.hypot(3 * (place[0] - x), place[1] - y));
  }

  #hover(pointer) {
    const found = (this.#pointer = pointer) && this.#nearest(pointer);
    this.tip.hidden = !found;
    fill(this.cursor, found && h(`g.${found.line.kind}`, h("circle", { cx: found.place[0], cy: found.place[1], r: 4 })));
    if (!found) return;
    fill(this.tip, found.line.name && h("small", found.line.name), this.#spec.describe(found.point));
    const { offsetWidth, offsetHeight } = this.tip, [x, y] = found.place;
    this.tip.style.translate = `${Math.max(Math.min(x - offsetWidth / 2, this.area.clientWidth - offsetWidth), 0)}px ${y - offsetHeight - 10}px`;
  }
}

const scale = ([low, high], from, to) => (value) => from + ((value - low) / (high - low)) * (to - from);

function axis({ range, zero, ticks = d3.ticks }, points, coordinate, most) {
  let [low, high] = range ?? d3.extent(points, (point) => point[coordinate]);
  if (zero) low = 0;
  if (!(high > low)) [low, high] = low > 0 ? [0, low] : low < 0 ? [low, 0] : [0, 1];
  const found = [most, 2 * most].map((count) => ticks(low, high, count)).find((each) => each.length > 1);
  return { range: [low, high], ticks: found ?? [low, high] };
}

/** Keeps the ends, and the lowest and the highest of each run of points, so that no spike is lost. */
function thin(points) {
  if (points.length <= MAX_POINTS) return points;
  const run = Math.ceil((2 * points.length) / MAX_POINTS);
  const extremes = d3.range(0, points.length, run).flatMap((at) => {
    const part = points.slice(at, at + run), height = (point) => point[1];
    return [d3.least(part, height), d3.greatest(part, height)].sort((a, b) => a[0] - b[0]);
  });
  return [points[0], ...extremes, points.at(-1)];
}
