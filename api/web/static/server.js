// The server, as the page's source of data.
//
// The token is kept in local storage and sent in a header. Unlike a cookie, it is thus out of reach of a page that a
// sandbox serves on another port or subdomain.

const STORED = "treesearch-session";
const part = encodeURIComponent;

export class Server {
  live = true;
  session = JSON.parse(localStorage.getItem(STORED));

  constructor(onSignOut) {
    this.onSignOut = onSignOut;
  }

  get writable() {
    return !this.session?.read_only;
  }

  get serverWide() {
    return this.session?.server_wide !== false;
  }

  /** None for the default one, which a single user need never hear of. */
  get project() {
    return this.session?.project === "default" ? null : this.session?.project;
  }

  /** With a key or a link's token, neither of which is kept. */
  async signIn(credential) {
    this.session = await this.call("POST", "tokens", { kind: "session" }, { credential });
    localStorage.setItem(STORED, JSON.stringify(this.session));
  }

  signOut(reason) {
    this.session = null;
    localStorage.removeItem(STORED);
    this.onSignOut(reason);
  }

  trees = async (signal) => (await this.get("trees", signal)).trees;
  hosts = async (signal) => (await this.get("hosts", signal)).hosts;
  status = (signal) => this.get("server", signal);
  node = (id) => this.get(`nodes/${part(id)}`);
  diff = (id, against) => this.get(`nodes/${part(id)}/diff?against=${part(against)}`);
  matches = (tree, text) => this.get(`browser/trees/${part(tree)}/matches?text=${part(text)}`);
  outline = (tree, after, signal) => this.get(`browser/trees/${part(tree)}/outline${after == null ? "" : `?after=${after}`}`, signal);
  events = async (tree, query, signal) => (await this.get(`trees/${part(tree)}/events?${new URLSearchParams(query)}`, signal)).events;
  pin = (id, pinned) => this.call("PATCH", `nodes/${part(id)}`, { pinned });
  prune = (id, dry_run) => this.call("POST", `nodes/${part(id)}/prune`, { dry_run });
  export = (tree, format) => this.call("GET", `trees/${part(tree)}/export?format=${format}`, undefined, { as: "blob" });

  async expand(id, run) {
    const [{ node, error }] = (await this.call("POST", `nodes/${part(id)}/expand`, { actions: [{ run }] })).results;
    if (error) throw new Error(error.message);
    return node;
  }

  async history(tree, after) {
    const pages = [];
    for (let page; (page = await this.events(tree, { after })).length; after = page.at(-1).cursor) pages.push(page);
    return pages.flat();
  }

  get(path, signal) {
    return this.call("GET", path, undefined, { signal });
  }

  async call(method, path, body, { signal, credential, as = "json" } = {}) {
    const headers = { "X-API-Key": credential ?? this.session?.token ?? "" };
    const response = await fetch(`v1/${path}`, { method, headers, signal, body: JSON.stringify(body), cache: "no-store" }).catch(() => {
      throw new Error("the server does not answer; check that `treesearch serve` is running");
    });
    if (response.ok) return response[as]();
    const error = await response.json().catch(() => ({ message: `the server answered ${response.status}` }));
    if (response.status === 401 && !credential && this.session) this.signOut("Your sign-in has ended.");
    throw Object.assign(new Error(error.message), { status: response.status });
  }
}
