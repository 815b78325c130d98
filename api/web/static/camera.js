// Panning and zooming.
//
// Searches are very wide or very deep, so each axis has its own scale. A fit fills the view both ways, and zooming in
// stretches each axis only until it is comfortable to read.

class Axis {
  offset = 0;
  scale = 1;

  /** `roomy` is the most pixels that a fit gives one step, and `most` the most that zooming does. */
  constructor(roomy, most, before, after) {
    Object.assign(this, { roomy, most, before, after, base: roomy });
  }

  at(place) {
    return this.offset + place * this.scale;
  }

  fitting(pixels, [low, high]) {
    return Math.min(Math.max(pixels - this.before - this.after, 1) / (high - low), this.roomy);
  }

  fit(pixels, [low, high], centred) {
    this.scale = this.base = this.fitting(pixels, [low, high]);
    const spare = pixels - this.before - this.after - (high - low) * this.scale;
    this.offset = this.before + (centred ? spare / 2 : 0) - low * this.scale;
  }

  /** Follows d3-zoom's step, in which its own offset went `from` one place `to` another, and its zoom grew by `ratio`. */
  follow(zoom, ratio, from, to) {
    if (Math.abs(ratio - 1) < 1e-6) return (this.offset += to - from);
    const still = (to - from * ratio) / (1 - ratio), scale = Math.min(this.base * zoom, this.most);
    this.offset = still - ((still - this.offset) * scale) / this.scale;
    this.scale = scale;
  }
}

export class Camera {
  x = new Axis(400, 460, 32, 56);
  y = new Axis(40, 64, 22, 48);
  /** Whether the user has panned or zoomed since the last fit. Until then, the view follows the tree as it grows. */
  touched = false;
  #last = d3.zoomIdentity;

  constructor(element, onMove) {
    this.element = element;
    this.zoom = d3.zoom().clickDistance(4).on("zoom", ({ transform }) => {
      this.touched ||= !["k", "x", "y"].every((part) => transform[part] === this.#last[part]);
      const ratio = transform.k / this.#last.k;
      for (const axis of ["x", "y"]) this[axis].follow(transform.k, ratio, this.#last[axis], transform[axis]);
      this.#last = transform;
      onMove();
    });
    this.target = d3.select(element).call(this.zoom).on("dblclick.zoom", null);
  }

  /** Lets the zoom run from well outside the whole tree to well inside one node. */
  bound(depths, rows) {
    const { x, y, element } = this;
    Object.assign(this, { depths, rows });
    const whole = Math.min(x.fitting(element.clientWidth, depths) / x.base, y.fitting(element.clientHeight, rows) / y.base, 1);
    this.zoom.scaleExtent([whole / 3, Math.max(x.most / x.base, y.most / y.base)]);
  }

  fit() {
    this.touched = false;
    this.x.fit(this.element.clientWidth, this.depths, false);
    this.y.fit(this.element.clientHeight, this.rows, true);
    this.bound(this.depths, this.rows);
    this.target.call(this.zoom.transform, (this.#last = d3.zoomIdentity));
  }

  zoomBy(factor, point) {
    this.target.call(this.zoom.scaleBy, factor, point);
  }

  point(node) {
    return [this.x.at(node.depth), this.y.at(node.y)];
  }

  sees(node) {
    const [x, y] = this.point(node);
    return x > 8 && y > 8 && x < this.element.clientWidth - 8 && y < this.element.clientHeight - 8;
  }

  centre(node) {
    const [x, y] = this.point(node);
    this.x.offset += this.element.clientWidth / 2 - x;
    this.y.offset += this.element.clientHeight / 2 - y;
  }
}
