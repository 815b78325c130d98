// The inside of the terminal's frame. Removing the frame closes the socket, and that ends the fork.

import { FitAddon } from "./vendor/addon-fit.js";
import { Terminal } from "./vendor/xterm.js";

const MAX_BACKLOG = 8 << 20;
const MAX_FRAME_BYTES = 1 << 20;
const STATUSES = { queued: "Queued: every VM is in use. The shell starts when one is free.", forking: "Forking…" };

const terminal = new Terminal({
  fontFamily: 'ui-monospace, Menlo, Consolas, "DejaVu Sans Mono", monospace',
  fontSize: 13,
  scrollback: 5000,
  theme: { background: "#0d1117" },
  linkHandler: { activate() {} }, // A guest's links stay text.
});
const fit = new FitAddon();
terminal.loadAddon(fit);
terminal.open(document.getElementById("screen"));
fit.fit();
terminal.focus();
addEventListener("focus", () => terminal.focus());
addEventListener("resize", () => fit.fit());

// Tab and Escape belong to the shell, so the keyboard needs another way out.
terminal.attachCustomKeyEventHandler((event) => {
  if (!(event.shiftKey && event.key === "Escape")) return true;
  frameElement.closest("dialog").close();
  return false;
});

const { node, token } = frameElement.terminal;
const size = () => ({ cols: Math.min(terminal.cols, 1000), rows: Math.min(terminal.rows, 1000) });
const address = new URL(`../v1/browser/nodes/${encodeURIComponent(node)}/terminal?${new URLSearchParams(size())}`, location);
const socket = new WebSocket(address.href.replace(/^http/, "ws"), ["terminal", token]);
socket.binaryType = "arraybuffer";

const say = (text) => terminal.write(`\x1b[0;2m${text.replace(/\p{Cc}/gu, " ")}\x1b[0m\r\n`);
const unsent = [];
const send = (data) => (socket.readyState === WebSocket.CONNECTING ? unsent.push(data) : socket.readyState === WebSocket.OPEN && socket.send(data));
const type = (text) => {
  const data = new TextEncoder().encode(text);
  for (let at = 0; at < data.length; at += MAX_FRAME_BYTES) send(data.subarray(at, at + MAX_FRAME_BYTES));
};
let backlog = 0;
let ending = "The connection closed.";

type(frameElement.terminal.early);
frameElement.terminal.early = null;
socket.onopen = () => unsent.splice(0).forEach(send);
socket.onmessage = ({ data }) => {
  if (typeof data === "string") {
    const { status, error, exit_code } = JSON.parse(data);
    if (status) return say(STATUSES[status]);
    ending = error?.message ?? `The shell exited with status ${exit_code}.`;
  } else if (backlog < MAX_BACKLOG) {
    // A flood is dropped, rather than left to fill the tab's memory.
    backlog += data.byteLength;
    terminal.write(new Uint8Array(data), () => (backlog -= data.byteLength));
  }
};
socket.onclose = () => terminal.write("\r\n", () => say(ending));
terminal.onData(type);
terminal.onBinary((text) => send(Uint8Array.from(text, (character) => character.charCodeAt(0))));
terminal.onResize(() => send(JSON.stringify(size())));
