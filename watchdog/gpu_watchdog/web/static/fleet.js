// The fleet's view. The figures, the map, the free GPUs and the faults all cover the nodes that pass the filter.

import { address, go, linkTo, toNode } from "./address.js";
import { byId, byName, draw, el, gibibytes, isOutdated, number, plural, sum } from "./dom.js";
import { faultEntry, noFaults, orphanEntry, outbreakEntry } from "./faults.js";
import { empty, figure, mark, timeline } from "./lists.js";
import { showMap } from "./map.js";
import { FILTERS, search, skuTerm, splitTerms } from "./search.js";

const SEVERITIES = ["critical", "warning", "info"];
const limits = { faults: 12, where: 24 };
const sorted = new WeakMap();
let latest = null;
let isTyping = false;

// One search is one step of the history, however many keys it took.
byId("search").oninput = () => {
  go({ q: byId("search").value.trim() }, { replace: isTyping });
  isTyping = true;
};
byId("search").onchange = () => (isTyping = false);
addEventListener("popstate", () => (isTyping = false));

export function showFleet(fleet) {
  latest = fleet;
  const { q, show } = address();
  if (isOutdated(byId("search"), q) && byId("search").value.trim() !== (q ?? "")) byId("search").value = q ?? "";
  if (!sorted.has(fleet)) sorted.set(fleet, fleet.nodes.toSorted((a, b) => byName(a.node, b.node)));
  const { found, bySku } = search(sorted.get(fleet), fleet.skus, q);
  const only = Object.hasOwn(FILTERS, show) ? show : null;
  const nodes = only ? found.filter(FILTERS[only][1]) : found;
  const isFiltered = Boolean(q || only);
  const skus = skusOf(nodes, fleet.skus);
  const entries = entriesOf(fleet, isFiltered && new Set(nodes.map((node) => node.node)));
  const isBlind = fleet.isOld || !fleet.engine.leader || fleet.awaited > 0 || !fleet.nodes.length || nodes.some(FILTERS.unknown[1]);

  const open = isFiltered ? entriesOf(fleet).length : entries.length;
  document.title = `${open ? `(${number(open)}) ` : ""}GPU watchdog`;
  draw(byId("healths"), [Object.values(FILTERS).map(([, test]) => found.filter(test).length), only], chips);
  draw(byId("matching"), isFiltered && [nodes.length, fleet.nodes.length, linkTo({ q: null, show: null })], matching);
  draw(byId("figures"), figures(fleet, nodes, skus, entries, isBlind), (all) => all.map(figure));
  draw(byId("skus"), [skus, fleet.isOld], () => (skus.length ? skus.map((row) => sku(row, fleet.isOld)) : empty(isFiltered ? "No GPU matches." : "No GPU has been reported.")));
  showWhere(bySku || only === "free" ? nodes : []);
  showFaults(fleet, entries, isBlind);
  draw(byId("latest"), [fleet.events, fleet.isOld], ([events, isOld]) => timeline(events, true, isOld));
  showMap(fleet.nodes, nodes);
}

function chips([counts, only]) {
  return Object.entries(FILTERS).map(([kind, [words]], at) => {
    const attributes = { "data-kind": kind, "aria-pressed": String(only === kind), onclick: () => go({ show: only === kind ? null : kind }) };
    if (kind === "person" && !counts[at] && only !== kind) return null;
    return el("button.chip", attributes, mark(kind), words, el("b", {}, number(counts[at])));
  });
}

function matching(counts) {
  if (!counts) return [];
  const [some, all, href] = counts;
  return [el("span", {}, `Showing ${number(some)} of ${plural(all, "node")}.`), el("a.quiet", { href }, "Show all")];
}

function skusOf(nodes, all) {
  const parts = Map.groupBy(nodes.flatMap((node) => node.totals), (row) => row.sku);
  return all
    .filter((row) => parts.has(row.sku))
    .map((row) => ({ ...row, ...Object.fromEntries(["gpus", "free", "in_use"].map((field) => [field, sum(parts.get(row.sku), field)])) }));
}

/** In the server's order, with each outbreak in the place of its first fault. Without `names`, for every node. */
function entriesOf({ faults, outbreaks, incidents }, names) {
  const isShown = (row) => !names || names.has(row.node);
  const byOutbreak = new Map(outbreaks.map((each) => [each.id, each]));
  const groups = Map.groupBy(faults.filter(isShown), (fault) => fault.outbreak ?? fault);
  return [
    ...[...groups.values()].map((own) => ({ outbreak: byOutbreak.get(own[0].outbreak), faults: own })),
    ...incidents.filter((row) => !row.incident && isShown(row)).map((orphan) => ({ orphan, faults: [] })),
  ];
}

function tally(words) {
  return [...Map.groupBy(words, (word) => word)].map(([word, all]) => `${number(all.length)}\u00a0${word}`).join(" · ");
}

function figures(fleet, nodes, skus, entries, isBlind) {
  const troubled = nodes.map((node) => node.health).filter((health) => health !== "healthy");
  const faults = entries.flatMap((entry) => entry.faults);
  const severities = SEVERITIES.flatMap((severity) => faults.filter((fault) => fault.severity === severity).map(() => severity));
  const outbreaks = entries.filter((entry) => entry.outbreak);
  const together = outbreaks.length ? ` · ${number(outbreaks.flatMap((entry) => entry.faults).length)} in ${plural(outbreaks.length, "outbreak")}` : "";
  const [serving, cordoned] = ["serving", "cordon"].map((kind) => nodes.filter(FILTERS[kind][1]).length);
  const isUnknown = fleet.isOld || !fleet.nodes.length;
  const isUnjudged = isUnknown || !fleet.engine.leader || fleet.awaited > 0;
  const known = (count, unknown) => (unknown ? "Unknown" : number(count));
  const outOf = (count, unknown) => !unknown && `of ${number(count)}`;
  return [
    ["Healthy nodes", known(nodes.length - troubled.length, isUnknown), outOf(nodes.length, isUnknown), tally(troubled.sort()) || (nodes.length ? "no problems" : "no nodes")],
    ["Free GPUs", known(sum(skus, "free"), isUnknown || fleet.caveat), outOf(sum(skus, "gpus"), isUnknown || fleet.caveat), isUnknown ? "" : `${number(sum(skus, "in_use"))} in use · ${plural(skus.length, "SKU")}`],
    ["Open faults", known(faults.length, isUnjudged && !faults.length), null, tally(severities) + together || (isBlind ? "none that can be seen" : "all quiet"), severities[0]],
    ["Faulty, taking jobs", known(serving, isUnjudged && !serving), null, `${plural(cordoned, "node")} cordoned`, serving ? "critical" : null],
  ];
}

/** A second click undoes the first. The other terms of the search stay. */
function findFree(name) {
  const { q, show } = address();
  const [term, terms] = [skuTerm(name), splitTerms(q)];
  const others = terms.filter((each) => !each.startsWith("sku="));
  go(terms.includes(term) && show === "free" ? { q: others.join(" "), show: null } : { q: [...others, term].join(" "), show: "free" });
}

function sku(row, isOld) {
  const share = (count) => ({ "--share": count / row.gpus });
  const rest = row.gpus - row.free - row.in_use;
  const notes = [row.memory_bytes && `${gibibytes(row.memory_bytes)} GiB`, ...(isOld ? [] : [`${number(row.in_use)} in use`, rest && `${number(rest)} unavailable`])];
  return el(
    "button.sku",
    { "data-key": row.sku, title: "Show where they are free", onclick: () => findFree(row.sku ?? "") },
    el(".line", {}, el("b", {}, row.sku ?? "Unknown SKU"), el("span.quiet", {}, el("strong", {}, isOld ? "?" : number(row.free)), ` of ${number(row.gpus)}`)),
    el(".bar", {}, el("i.free", share(row.free)), el("i.busy", share(row.in_use))),
    el("p.quiet", {}, notes.filter(Boolean).join(" · ")),
  );
}

function more(list, total) {
  const onclick = () => {
    limits[list] *= 4;
    showFleet(latest);
  };
  return total > limits[list] && el("button.more", { onclick }, `Show more of the other ${number(total - limits[list])}`);
}

function showWhere(nodes) {
  const free = nodes.filter((node) => node.free).sort((a, b) => b.free - a.free);
  const link = ([name, count]) => el("a.name", { ...toNode(name), "data-key": name }, name, el("span", {}, `${count} free`));
  draw(byId("where"), [free.slice(0, limits.where).map((node) => [node.node, node.free]), free.length], ([first, total]) =>
    total ? [el("h3", {}, `On ${plural(total, "node")}, most free first`), el(".links", {}, first.map(link)), more("where", total)] : [],
  );
}

function showFaults(fleet, entries, isBlind) {
  const incidents = Map.groupBy(fleet.incidents, (row) => row.node);
  const first = entries.slice(0, limits.faults).map(({ orphan, outbreak, faults }) => {
    if (orphan) return [orphanEntry, orphan, true];
    if (outbreak) return [outbreakEntry, outbreak, [...new Set(faults.map((fault) => fault.node))]];
    return [faultEntry, faults[0], incidents.get(faults[0].node) ?? [], { named: true }];
  });
  draw(byId("faults"), [first, entries.length, isBlind], () => [
    ...first.map(([build, ...data]) => build(...data)),
    more("faults", entries.length),
    !entries.length && noFaults(isBlind),
  ]);
}
