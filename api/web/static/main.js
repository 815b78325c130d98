// Picks the view that the address names.

import { Address } from "./address.js";
import { button, failure, fill, h, notify, state } from "./dom.js";
import { hostsView } from "./hosts.js";
import { runView } from "./run.js";
import { runPairView } from "./run-pair.js";
import { runsView } from "./runs.js";
import { Saved } from "./saved.js";
import { Server } from "./server.js";
import { signInForm } from "./sign-in.js";
import { treeView } from "./tree.js";
import { treesView } from "./trees.js";
import { isTransient } from "./waiting.js";

const RETRY_MS = 2000;
/** The first whose field is in the address. */
const VIEWS = { tree: treeView, against: runPairView, run: runView, runs: runsView, hosts: hostsView };

const source = Saved.present ? new Saved() : new Server(show);
const main = document.querySelector("main");
const heading = document.getElementById("heading");
let leave = new AbortController();

/** A view fills `main` and `heading`, and stops its work at `signal`. */
async function show(reason, waiting = state("Loading…")) {
  leave.abort();
  const { signal } = (leave = new AbortController()), address = new Address(signal);
  document.title = "treesearch";
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  fill(heading);
  fill(main, waiting);
  if (source.live && address.has("token")) reason = await followLink(address);
  if (signal.aborted) return;
  showAccount();
  if (source.live && !source.session) return fill(main, signInForm(source, reason, show)).querySelector("input").focus();
  const view = source.live ? (Object.entries(VIEWS).find(([field]) => address.has(field))?.[1] ?? treesView) : treeView;
  if (view !== treeView) showLists(view);
  await view({ source, address, main, heading, signal }).catch((error) => {
    if (signal.aborted) return;
    if (!("status" in error)) reportError(error);
    const told = state(failure(error), button("Try again", () => show()), " ", h("a", { href: "#" }, "All trees"));
    fill(main, told);
    if (isTransient(error)) setTimeout(() => signal.aborted || show(undefined, told), RETRY_MS);
  });
}

/** Takes the token out of the address, so that it is not bookmarked or passed on. Returns what went wrong. */
async function followLink(address) {
  const token = address.get("token");
  address.keep({ token: null });
  try {
    if (!(await source.signIn(token))) notify("This link allows less than your own sign-in, which stays. A private window shows what others see.");
  } catch (error) {
    const reason = error.status === 401 ? "This link has expired, or is for another server." : error.message;
    if (source.session && (error.status !== 401 || source.limited)) notify(reason, true);
    return reason;
  }
}

function showLists(current) {
  const link = (name, href, ...views) => h("a", { href, "aria-current": views.includes(current) && "page" }, name);
  const links = [link("Trees", "#", treesView), link("Runs", "#runs", runsView, runView, runPairView), source.serverWide && link("Hosts", "#hosts", hostsView)];
  fill(heading, h("nav", { "aria-label": "Lists" }, links));
}

function showAccount() {
  fill(
    document.getElementById("account"),
    source.project && h("span.badge", { title: "Project" }, source.project),
    !source.writable && h("span.badge", source.live ? "read-only" : "saved copy"),
    button("◐", switchTheme, { "aria-label": "Switch between light and dark", title: "Light or dark" }),
    source.session && button("Sign out", () => source.signOut()),
  );
}

const prefersDark = matchMedia("(prefers-color-scheme: dark)");

function applyTheme(chosen = source.live && localStorage.getItem("treesearch-theme")) {
  document.documentElement.dataset.theme = chosen || (prefersDark.matches ? "dark" : "light");
  dispatchEvent(new Event("themechange"));
}

function switchTheme() {
  const theme = document.documentElement.dataset.theme === "dark" ? "light" : "dark";
  if (source.live) localStorage.setItem("treesearch-theme", theme);
  applyTheme(theme);
}

prefersDark.addEventListener("change", () => applyTheme());
addEventListener("hashchange", () => show());
applyTheme();
show();
