// The graph: its layout, its canvas, and what the pointer and the keys do to it.

import { arrange } from "./arrange.js";
import { Camera } from "./camera.js";
import { METRICS, palette, shading } from "./colours.js";
import { button, fill, h } from "./dom.js";
import { marks, named, title } from "./format.js";
import { paint } from "./paint.js";

/** With more marks than this, a gesture moves the last picture, and a new one is painted when it rests. */
const QUICK_MARKS = 600;
const REST_MS = 90;
const REACH = 14;
const HELP = "Arrow keys move between nodes, Space collapses one, plus and minus zoom, and 0 fits the tree.";

export class Graph {
  #columns = [];
  #painted = { spots: [] };
  #frame = 0;
  #timer = 0;

  constructor(model, signal) {
    this.model = model;
    this.canvas = h("canvas");
    this.ring = h("div.ring", { hidden: true });
    this.tip = h("div.tip", { hidden: true });
    this.surface = h("div.surface", { tabindex: 0, role: "application", "aria-label": `Graph. ${HELP}` }, this.canvas, this.ring);
    const spoken = h("div.unseen", { "aria-live": "polite" });
    const controls = h(
      "div.controls",
      button("+", () => this.#zoom(2), { "aria-label": "Zoom in" }),
      button("−", () => this.#zoom(0.5), { "aria-label": "Zoom out" }),
      button("Fit", () => this.fit(), { title: HELP }),
    );
    this.element = h("div.graph", this.surface, controls, this.tip, spoken);
    this.camera = new Camera(this.surface, () => this.#moved());
    this.colours = palette();

    d3.select(this.surface)
      .on("click", (event) => this.#under(event) && model.pick(this.#under(event), event))
      .on("dblclick", (event) => this.#under(event) && model.collapse(this.#under(event)))
      .on("pointermove pointerleave", (event) => this.#hover(event))
      .on("keydown", (event) => this.#press(event));
    model.on("shape", () => this.#layOut());
    model.on("facts", () => ((this.shading = shading(model)), this.#repaint()));
    model.on("selection", () => {
      const node = model.selected;
      if (node && this.surface.clientWidth && !this.camera.sees(node)) this.camera.centre(node);
      fill(spoken, node && `${title(node)}, depth ${node.depth}, reward ${model.text("reward", node.facts.reward)} ${marks(node.facts)}`);
      this.#repaint();
    });
    addEventListener("themechange", () => ((this.colours = palette()), this.#repaint()), { signal });
    new ResizeObserver(() => (this.camera.touched ? this.#repaint() : this.fit())).observe(this.surface);
  }

  fit() {
    this.camera.fit();
    this.#repaint();
  }

  /** A tidy tree shifts as it grows, so in a view that has been moved, the node that the user is looking at is held still. */
  #layOut() {
    const { model, camera, surface } = this;
    const watched = model.selected && camera.sees(model.selected) ? model.selected : this.#nearest(surface.clientWidth / 2, surface.clientHeight / 2);
    const was = watched?.y;
    this.#columns = arrange(model.nodes);
    camera.y.offset += (was - watched?.y || 0) * camera.y.scale;
    camera.bound([0, this.#columns.length - 1], d3.extent(model.nodes, (node) => node.y));
    if (camera.touched) this.#repaint();
    else this.fit();
  }

  #repaint() {
    clearTimeout(this.#timer);
    this.#frame ||= requestAnimationFrame(() => {
      this.#frame = 0;
      const { x, y } = this.camera;
      if (!this.surface.clientWidth) return;
      this.#painted = { x: { ...x }, y: { ...y }, spots: paint(this, this.#columns) };
      this.canvas.style.transform = "";
      this.#placeRing();
      performance.clearMarks("painted");
      performance.mark("painted");
    });
  }

  #moved() {
    this.tip.hidden = true;
    if (this.#painted.spots.length <= QUICK_MARKS) return this.#repaint();
    const [[wide, left], [tall, top]] = ["x", "y"].map((axis) => {
      const now = this.camera[axis], then = this.#painted[axis], ratio = now.scale / then.scale;
      return [ratio, now.offset - then.offset * ratio];
    });
    this.canvas.style.transform = `matrix(${wide}, 0, 0, ${tall}, ${left}, ${top})`;
    this.#placeRing();
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => this.#repaint(), REST_MS);
  }

  #placeRing() {
    const { selected, shown } = this.model;
    this.ring.hidden = !(selected?.index < shown.length) || Number.isNaN(selected.y);
    if (!this.ring.hidden) this.ring.style.translate = this.camera.point(selected).map((at) => `${at}px`).join(" ");
  }

  /** A label counts as part of its node. */
  #nearest(x, y, reach = Infinity) {
    const distance = (spot) => Math.hypot(x > spot.x ? x - spot.x : Math.max(spot.left - x, 0), y - spot.y);
    const spot = d3.least(this.#painted.spots, distance);
    return spot && distance(spot) <= reach ? spot.node : undefined;
  }

  #under(event) {
    return this.#nearest(...d3.pointer(event, this.surface), REACH);
  }

  #hover(event) {
    const node = event.type === "pointermove" && !event.buttons && this.#under(event), { metric } = this.model;
    this.tip.hidden = !node;
    this.surface.classList.toggle("pointing", Boolean(node));
    if (!node) return;
    const facts = [named(node), `${METRICS[metric].name} ${this.model.text(metric, node.facts[metric])}`, ...marks(node.facts)];
    fill(this.tip, h("code", title(node)), h("small", facts.join(" · ")));
    const [x, y] = d3.pointer(event, this.surface), { offsetWidth, offsetHeight } = this.tip;
    this.tip.style.translate = `${Math.min(x + 12, this.surface.clientWidth - offsetWidth - 4)}px ${y > offsetHeight + 16 ? y - offsetHeight - 12 : y + 20}px`;
  }

  #zoom(factor) {
    const { selected } = this.model;
    this.camera.zoomBy(factor, selected && this.camera.sees(selected) ? this.camera.point(selected) : undefined);
  }

  #press(event) {
    const { model } = this, node = model.selected ?? model.root, exists = (other) => model.exists(other);
    const go = (other) => other && model.select(other);
    const beside = (step) => {
      const column = this.#columns[node.depth]?.filter(exists) ?? [];
      go(column[column.indexOf(node) + step]);
    };
    const action = {
      ArrowLeft: () => go(node.parent),
      ArrowRight: () => go(node.children.find((child) => model.bestPath.has(child)) ?? node.children.find(exists)),
      ArrowUp: () => beside(-1),
      ArrowDown: () => beside(1),
      Home: () => go(model.root),
      End: () => go(model.best),
      " ": () => model.collapse(node),
      "+": () => this.#zoom(2),
      "=": () => this.#zoom(2),
      "-": () => this.#zoom(0.5),
      0: () => this.fit(),
    }[event.key];
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    action();
  }
}
