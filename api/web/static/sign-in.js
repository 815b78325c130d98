import { failure, fill, h } from "./dom.js";

export function signInForm(server, reason, onSignIn) {
  const key = h("input", { type: "password", required: true, autocomplete: "off", pattern: "[ -~]+", "aria-label": "API key", placeholder: "API key" });
  const problem = h("div", reason && failure({ message: reason }));
  const onsubmit = (event) => {
    event.preventDefault();
    server.signIn(key.value.trim()).then(
      () => onSignIn(),
      (error) => fill(problem, failure(error.status === 401 ? { message: "That is not a key of this server." } : error)),
    );
  };
  return h(
    "form.card.sign-in",
    { onsubmit },
    h("h1", "Sign in"),
    h("p", "Open the link that ", h("code", "treesearch serve"), " printed, or enter a key. The server's own is in ", h("code", "api-key"), " in the data directory."),
    h("div.row", key, h("button.primary", "Sign in")),
    problem,
  );
}
