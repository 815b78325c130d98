// An exported file, as the page's source of data.

const read = (name) => JSON.parse(document.getElementById(`saved-${name}`).textContent);

export class Saved {
  static present = Boolean(document.getElementById("saved-outline"));
  live = false;
  writable = false;
  #nodes = new Map(read("nodes").map((node) => [node.id, node]));

  outline = async () => read("outline");
  history = async () => read("events");
  node = async (id) => this.#nodes.get(id);

  async matches(_, text) {
    const holds = (value) =>
      value && typeof value === "object" ? Object.values(value).some(holds) : String(value ?? "").toLowerCase().includes(text.toLowerCase());
    const places = ({ id, action, observation, metadata }) =>
      [id, action, Object.keys(action?.write ?? {}), observation?.stdout, observation?.stderr, metadata.label];
    return [...this.#nodes.values()].filter((node) => holds(places(node))).map((node) => node.id);
  }
}
