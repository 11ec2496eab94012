// The map: a tile for each node while they are few, and a small mark for each when they are many.
// Elements are kept between readings and redrawn only where a node has changed, which keeps 10,000 of them cheap.

import { address, go, toNode } from "./address.js";
import { byId, byName, draw, el, isOutdated, plural, sum } from "./dom.js";
import { empty, mark } from "./lists.js";

const MOST_TILES = 160;
const MOST_LARGE_MARKS = 2000;
const [SKU, NOTHING] = ["sku", "none"];
const LABEL = "label:";

let places = new Map();

byId("group").onchange = () => go({ group: byId("group").value });

export function showMap(all, visible) {
  const size = visible.length <= MOST_TILES ? "tiles" : visible.length <= MOST_LARGE_MARKS ? "marks" : "specks";
  byId("map").className = size;
  byId("map").style.setProperty("--longest", visible.reduce((longest, node) => Math.max(longest, node.node.length), 0));
  byId("legend").hidden = size !== "tiles" || !visible.length;
  byId("mark-legend").hidden = size === "tiles";
  const groups = grouped(visible, chooseGrouping(all));
  if (isOutdated(byId("map"), [size, groups, all.length > 0])) byId("map").replaceChildren(...layOut(groups, all.length > 0));
  for (const node of visible) paint(places.get(node.node), node, size === "tiles");
}

function chooseGrouping(nodes) {
  const labels = [...new Set(nodes.flatMap((node) => Object.keys(node.labels)))].sort();
  const options = [[SKU, "By SKU"], ...labels.map((label) => [LABEL + label, `By ${label}`]), [NOTHING, "Ungrouped"]];
  draw(byId("group"), options, (all) => all.map(([value, words]) => el("option", { value }, words)));
  const chosen = [address().group, `${LABEL}rack`, SKU].find((wanted) => options.some(([value]) => value === wanted));
  if (byId("group").value !== chosen) byId("group").value = chosen;
  return chosen;
}

function grouped(visible, by) {
  const label = by.slice(LABEL.length);
  const title = (node) => {
    if (by === NOTHING) return "";
    if (by === SKU) return node.skus.join(" + ") || "No SKU reported";
    return Object.hasOwn(node.labels, label) ? `${label} ${node.labels[label]}` : `No ${label}`;
  };
  return [...Map.groupBy(visible, title)]
    .map(([name, members]) => [name, members.map((node) => node.node)])
    .sort(([a], [b]) => byName(a, b));
}

function layOut(groups, anyNodes) {
  places = new Map();
  if (!groups.length) return [empty(anyNodes ? "No node matches." : "No node has reported yet. Start an agent.")];
  const place = (name) => places.set(name, { link: el("a", toNode(name)) }).get(name).link;
  return groups.map(([title, names]) =>
    el(
      names.length > 128 ? ".group.large" : ".group",
      {},
      title ? el("h3", {}, title, el("span.quiet", {}, plural(names.length, "node"))) : null,
      el(".nodes", {}, names.map(place)),
    ),
  );
}

function paint(place, node, asTile) {
  const ladder = node.remedy?.stage && node.remedy.state;
  const service = [node.takes_jobs && "still takes jobs", node.cordon, ladder];
  const words = [`${node.node}: ${node.health}`, ...service, `${node.free} of ${sum(node.totals, "gpus")} GPUs free`].filter(Boolean).join(", ");
  const kind = node.takes_jobs ? "serving" : node.cordoned ? "cordon" : node.free ? "free" : "full";
  const key = words + kind + (asTile ? node.cards : "");
  if (place.key === key) return;
  place.key = key;
  const { link } = place;
  link.title = words;
  link.dataset.health = node.health;
  link.className = `${asTile ? "tile" : "mark"} ${kind}${node.remedy?.needs_person ? " person" : ""}`;
  // Nobody can tab through thousands of healthy nodes; the search box reaches them.
  link.tabIndex = asTile || node.health !== "healthy" ? 0 : -1;
  if (!asTile) return;
  link.ariaLabel = words;
  const note = { serving: "takes jobs", cordon: "cordoned", free: `${node.free} free`, full: node.health === "unknown" ? "unknown" : "none free" }[kind];
  link.replaceChildren(
    el("span.name", {}, node.node),
    el(".line", {}, el(".pips", {}, node.cards.map((state) => el("i.pip", { "data-state": state }))), mark(node.health)),
    el("span.note", {}, ((kind !== "serving" || node.remedy?.needs_person) && ladder) || note),
  );
}
