// The server, as the page's source of data.

import { beginSession, currentSession, dropSession, endAllSessions, sharedSession } from "./session.js";

const SLOW_AT_ONCE = 2;
const part = encodeURIComponent;
const query = (fields) => new URLSearchParams(Object.entries(fields).filter(([, value]) => value != null));

export class Server {
  live = true;

  /** `onSessionChange` hears when this tab is signed out, or becomes another's. */
  constructor(onSessionChange) {
    this.onSessionChange = onSessionChange;
    const rights = () => JSON.stringify({ ...this.session, token: null });
    let known = rights();
    this.noteRights = () => (known = rights());
    addEventListener("storage", () => known === rights() || (this.noteRights(), onSessionChange()));
  }

  get session() {
    return currentSession();
  }

  get writable() {
    return !this.session?.read_only;
  }

  /** To one tree or one run. */
  get limited() {
    return Boolean(this.session?.limited);
  }

  get serverWide() {
    return this.session?.server_wide !== false;
  }

  /** None for the default one, which a single user need never hear of. */
  get project() {
    return this.session?.project === "default" ? null : this.session?.project;
  }

  /** With a key or a link's token, neither of which is kept. False if the present session does more, and stays. */
  async signIn(credential) {
    const session = await this.call("POST", "tokens", { kind: "session" }, { credential }), shared = sharedSession();
    const ended = shared && (await this.call("GET", "server", undefined, { credential: shared.token }).then(() => false, (error) => error.status === 401));
    const taken = beginSession(session, ended ? null : shared);
    this.noteRights();
    return taken;
  }

  signOut() {
    endAllSessions();
    this.noteRights();
    this.onSessionChange();
  }

  overview = (run, after, signal) => this.get(`browser/trees?${query({ run, after })}`, signal);
  hosts = async (signal) => (await this.get("hosts", signal)).hosts;
  status = (signal) => this.get("server", signal);
  path = (id, count, signal) => this.get(`browser/nodes/${part(id)}/path?count=${count}`, signal);
  matches = (tree, text, signal) => this.get(`browser/trees/${part(tree)}/matches?${query({ text })}`, signal);
  outline = (tree, after, signal) => this.get(`browser/trees/${part(tree)}/outline?${query({ after })}`, signal);
  prunable = (id) => this.get(`browser/nodes/${part(id)}/prunable`);
  pin = (id, pinned) => this.call("PATCH", `nodes/${part(id)}`, { pinned });
  prune = (id, options) => this.call("POST", `nodes/${part(id)}/prune`, options);
  diff = (id, against, signal) => slow("diff", () => this.get(`nodes/${part(id)}/diff?${query({ against })}`, signal), signal);
  export = (tree, format) => slow("work", () => this.call("GET", `trees/${part(tree)}/export?format=${format}`, undefined, { as: "blob" }));

  async expand(id, action) {
    const [{ node, error }] = (await slow("work", () => this.call("POST", `nodes/${part(id)}/expand`, { actions: [action] }))).results;
    if (error) throw Object.assign(new Error(error.message), { status: error.code });
    return node;
  }

  async history(tree, after, signal) {
    const pages = [], next = async () => (await this.get(`trees/${part(tree)}/events?${query({ after, limit: 10_000 })}`, signal)).events;
    for (let page; (page = await next()).length; after = page.at(-1).cursor) pages.push(page);
    return pages.flat();
  }

  get(path, signal) {
    return this.call("GET", path, undefined, { signal });
  }

  /** Its errors have the `status`, which is 0 if there was no answer, and the `type` if the server itself gave one. */
  async call(method, path, body, { signal, credential, as = "json" } = {}) {
    const token = credential ?? this.session?.token ?? "";
    const lost = () => {
      signal?.throwIfAborted();
      throw Object.assign(new Error("the server does not answer; check that `treesearch serve` is running"), { status: 0 });
    };
    const response = await fetch(`v1/${path}`, { method, headers: { "X-API-Key": token }, signal, body: JSON.stringify(body), cache: "no-store" }).catch(lost);
    if (response.ok) return response[as]().catch(lost);
    const { message, type } = await response.json().catch(() => ({ message: `the server answered ${response.status}` }));
    if (response.status === 401 && !credential && token === this.session?.token) {
      dropSession(token);
      this.noteRights();
      this.onSessionChange("Your sign-in has ended.");
    }
    throw Object.assign(new Error(message), { status: response.status, type });
  }
}

/** All tabs together run only a few requests of a kind that takes long, which leaves connections for the quick ones. */
async function slow(kind, work, signal) {
  if (!navigator.locks) return work(); // A page has them over HTTPS, and on localhost.
  const names = d3.range(SLOW_AT_ONCE).map((at) => `treesearch-${kind}-${at}`), others = new AbortController();
  const options = { signal: AbortSignal.any([others.signal, signal ?? others.signal]) };
  return new Promise((resolve, reject) => {
    const run = () => others.signal.aborted || (others.abort(), work().then(resolve, reject));
    for (const name of names) navigator.locks.request(name, options, run).catch((error) => others.signal.aborted || reject(error));
  });
}
