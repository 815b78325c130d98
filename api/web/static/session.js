// Who is signed in. All tabs share one session, but for a tab whose link opens something else.
//
// Its token is kept in the browser's storage and sent in a header. Unlike a cookie, it is thus out of reach of a page
// that a sandbox serves on another port or subdomain.

const STORED = `treesearch-session${location.pathname === "/" ? "" : location.pathname}`; // A proxy may have several servers.
const SIGNED_OUT = `${STORED}-signed-out`;

export const sharedSession = () => JSON.parse(localStorage.getItem(STORED));

export function currentSession() {
  const own = JSON.parse(sessionStorage.getItem(STORED));
  return own && own.after === localStorage.getItem(SIGNED_OUT) ? own : sharedSession();
}

const covers = (one, other) =>
  one.project === other.project && one.limited === false && (other.read_only || !one.read_only) && (one.server_wide || !other.server_wide);

/** It takes no rights away from `shared`, the other tabs' session. Returns whether this tab now has the new one. */
export function beginSession(session, shared) {
  sessionStorage.removeItem(STORED);
  if (!shared || covers(session, shared)) localStorage.setItem(STORED, JSON.stringify(session));
  else if (!covers(shared, session)) sessionStorage.setItem(STORED, JSON.stringify({ ...session, after: localStorage.getItem(SIGNED_OUT) }));
  return currentSession().token === session.token;
}

export function dropSession(token) {
  for (const storage of [sessionStorage, localStorage]) if (JSON.parse(storage.getItem(STORED))?.token === token) storage.removeItem(STORED);
}

export function endAllSessions() {
  sessionStorage.removeItem(STORED);
  localStorage.removeItem(STORED);
  localStorage.setItem(SIGNED_OUT, Date.now());
}
