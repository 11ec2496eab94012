// Follows the address, polls the server, hands the data to the view, and shows whether it is current.

import { address, linkTo, onAddress } from "./address.js";
import { byId, draw, el, plural, setClock, span, updateAges } from "./dom.js";
import { showFleet } from "./fleet.js";
import { showNode } from "./node.js";
import { oldFleet, oldNode } from "./old.js";
import { DEFAULT_PERIOD, showPeriods, showReport } from "./report.js";

const POLL_MS = 1000;
const TIMEOUT_MS = 60_000;
const LIVE_SECONDS = 5;
const VIEWS = {
  fleet: { show: showFleet, whenOld: oldFleet, staleSeconds: 30 },
  node: { show: showNode, whenOld: oldNode, staleSeconds: 30 },
  report: { show: showReport, whenOld: (report) => report, staleSeconds: 180 },
};

/** The view at this address, and what is known of its data. An answer that comes late changes only its own. */
let current = null;

function follow() {
  const { view, node, since } = address();
  const [name, url] = node
    ? ["node", `api/node?${new URLSearchParams({ name: node })}`]
    : view === "report"
      ? ["report", `api/report?${new URLSearchParams({ since: since ?? DEFAULT_PERIOD })}`]
      : ["fleet", "api/fleet"];
  for (const [tab, changes] of [["fleet", { view: null }], ["report", { view: "report" }]]) {
    byId(`to-${tab}`).href = linkTo({ ...changes, node: null });
    byId(`to-${tab}`).ariaCurrent = tab === name ? "page" : null;
  }
  showPeriods(name === "report");
  if (url !== current?.url) {
    if (name !== current?.name || name === "node") scrollTo(0, 0);
    keepPolling((current = { name, url, ...VIEWS[name] }));
  }
  current.drawn = null;
  show();
}

async function keepPolling(view) {
  for (let first = true; first || view === current; first = false) {
    // The server reads the bus only while it has viewers.
    if (first || !document.hidden) await poll(view).then(show).catch(reportError);
    await new Promise((resume) => setTimeout(resume, POLL_MS));
  }
}

async function poll(view) {
  const token = sessionStorage.getItem("token");
  // A header holds bytes, and the server compares them with the token's UTF-8.
  const headers = token ? { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(token))}` } : {};
  let response, text, data;
  try {
    response = await fetch(view.url, { headers, signal: AbortSignal.timeout(TIMEOUT_MS) });
    text = await response.text();
    data = text === view.text ? view.data : JSON.parse(text);
  } catch {
    view.trouble = "The page's server cannot be reached.";
    return;
  }
  byId("login").hidden = response.status !== 401;
  if ([400, 401, 404].includes(response.status)) {
    view.data = view.text = view.trouble = null;
    view.refusal = response.status === 401 ? token && "That token was refused." : data.error;
    return;
  }
  view.refusal = null;
  view.trouble = data.error && `The bus cannot be read: ${data.error}`;
  if (!response.ok || data === view.data) return;
  // Age is in whole seconds, so it is taken once for each reading, or ages would run to and fro.
  const age = 1000 * response.headers.get("Age");
  if (data.time) setClock(Date.parse(data.time) + age);
  Object.assign(view, { data, text, readAt: Date.now() - age, old: null });
}

function show() {
  const { name, data, trouble, refusal } = current;
  const age = (Date.now() - current.readAt) / 1000;
  const stale = Boolean(data && (trouble || age > current.staleSeconds));
  for (const each of Object.keys(VIEWS)) byId(each).hidden = each !== name || !data;
  byId(name).classList.toggle("stale", stale);
  const wanted = stale ? (current.old ??= current.whenOld(data)) : data;
  if (wanted && wanted !== current.drawn) current.show((current.drawn = wanted));
  draw(byId("notices"), notices(stale).filter(Boolean), (all) => all.map((words) => el("p.notice", {}, words)));

  if (stale) pill("freshness", "critical", `${span(age)} old`);
  else if (data) pill("freshness", data.awaited ? "unknown" : "healthy", data.awaited ? "Incomplete" : age > LIVE_SECONDS ? `${span(age)} old` : "Live");
  else pill("freshness", "unknown", trouble || refusal || !byId("login").hidden ? "No data" : "Loading");
  byId("engine").hidden = name === "report" || !data || stale;
  if (!byId("engine").hidden) {
    pill("engine", ...(data.engine.leader ? ["healthy", "Engine running"] : ["critical", "No engine"]));
    byId("engine").title = data.engine.leader ?? "";
  }
  updateAges();
}

function notices(stale) {
  const { name, data, trouble, refusal } = current;
  if (stale) return [`This is old data. ${trouble ?? "A newer reading has not arrived."}`];
  if (!data) return [refusal, trouble && `The fleet's state is unknown. ${trouble}`];
  if (name === "report") return [];
  const unread = plural(data.engine.backlog, "event");
  return [
    data.caveat,
    data.awaited && `The bus has come back empty. ${plural(data.awaited, "node")} that it had must report again.`,
    !data.engine.leader && `No engine is running: nothing is cordoned or notified. Faults show its last state, with ${unread} unread.`,
  ];
}

function pill(id, health, words) {
  byId(id).dataset.health = health;
  byId(id).textContent = words;
}

byId("login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", byId("token").value.trim());
  poll(current).then(show);
};

onAddress(follow);
follow();
setInterval(show, 1000);
