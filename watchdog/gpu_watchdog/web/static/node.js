// One node's view: its GPUs and components, what is wrong, and what has happened.

import { linkTo } from "./address.js";
import { ago, byId, draw, el, gibibytes, number, plural } from "./dom.js";
import { faultEntry, noFaults, orphanEntry } from "./faults.js";
import { empty, mark, remedyTag, serviceTags, timeline } from "./lists.js";

const COLDEST = 20;
const FEW_NAMES = 8;
const TONES = { lost: "critical", faulty: "critical", degraded: "warning" };

export function showNode(node) {
  document.title = `${node.node} · GPU watchdog`;
  draw(byId("about"), [{ ...node, time: null, gpus: null, events: null }, linkTo({ node: null })], about);
  byId("gpus").classList.toggle("doubted", Boolean(node.doubt));
  const causes = new Map(node.faults.map((fault) => [fault.id, fault]));
  const ageless = node.gpus.map((row) => ({ ...row, age_seconds: null, fault: causes.get(row.fault) }));
  draw(byId("gpus"), ageless, (gpus) => (gpus.length ? gpus.map(gpu) : el(".card", {}, empty("No GPU has been reported."))));
  byId("components").hidden = !node.components.length;
  draw(byId("components"), node.components, components);
  draw(byId("node-faults"), [node.faults, node.outbreaks, node.incidents, node.health === "unknown"], faults);
  draw(byId("remedy"), node.remedy, ladder);
  draw(byId("returns"), [node.returns, node.faults.length > 0 && node.node], wayBack);
  draw(byId("conditions"), node.conditions, conditions);
  draw(byId("timeline"), [node.events, node.isOld], ([events, isOld]) => timeline(events, false, isOld));
}

function about([node, fleetUrl]) {
  const { node: name, health, labels, read_at, doubt } = node;
  const cordon = node.faults.find((fault) => fault.cordon)?.cordon ?? node.cordon;
  return [
    el("a.quiet.back", { href: fleetUrl }, "← Fleet"),
    el(
      ".title",
      {},
      el("h1", {}, name),
      el("span.tag.toned", { "data-health": health }, mark(health), health),
      serviceTags(node.takes_jobs, cordon, node.cordoned),
      remedyTag(node.remedy),
      Object.entries(labels).map(([label, value]) => el("span.tag", {}, `${label}=${value}`)),
    ),
    el("p.verdict", {}, node.isOld ? `Its present state is unknown. When last read: ${node.summary}` : node.summary),
    el("p.quiet", {}, read_at ? ["GPUs read ", ago(read_at)] : "No report", doubt && ` · ${doubt}`),
  ];
}

function faults([open, outbreaks, incidents, isUnknown]) {
  const entries = [
    ...open.map((fault) => faultEntry(fault, incidents, { outbreak: outbreaks.find((each) => each.id === fault.outbreak) })),
    ...incidents.filter((row) => !row.incident).map((row) => orphanEntry(row, false)),
  ];
  return entries.length ? entries : noFaults(isUnknown);
}

function ladder(remedy) {
  if (!remedy) return [];
  const attempt = (each) => el("li", {}, el("p", {}, each.summary), ago(each.acted ?? each.began));
  const deadline = remedy.deadline && `Deadline: ${new Date(remedy.deadline).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "long" })}.`;
  return [
    el("h3", {}, "Remedy"),
    el("p.now", {}, [remedy.summary, remedy.waits].filter(Boolean).join(" ")),
    deadline && el("p.quiet.deadline", {}, deadline),
    remedy.attempts.length > 0 && el("ol", {}, remedy.attempts.map(attempt)),
  ];
}

function wayBack([steps, toRelease]) {
  if (!steps.length) return [];
  const byHand = toRelease ? [el("p.quiet", {}, `Or a person ends its incidents now: gpu-watchdog release ${toRelease}`)] : [];
  return [el("h3", {}, "Before it returns to service"), el("ul", {}, steps.map((step) => el("li", {}, step))), ...byHand];
}

function conditions(open) {
  if (!open.length) return [];
  const line = (condition) => el(".condition", {}, el("p", {}, condition.summary), ago(condition.since));
  return el("details", {}, el("summary", {}, `${plural(open.length, "open condition")}, as first reported`), open.map(line));
}

/** Those that are alike share a line, since a node can have 40 fans. */
function components(all) {
  const line = ([key, alike]) => {
    const { kind, state, health } = alike[0];
    const tone = TONES[health] ?? (health === "not watched" ? "info" : health);
    const names = alike.map((each) => each.name).join(", ");
    const isFolded = alike.length > FEW_NAMES && !TONES[health];
    return el(
      "li.component",
      { "data-key": key, "data-health": tone },
      el(".line", {}, mark(tone), el("b", {}, `${number(alike.length)} × ${kind}`), el("span.state", {}, state), el("span.tag", {}, health)),
      isFolded ? el("details", {}, el("summary", {}, "Names"), el("p.names", {}, names)) : el("p.names", {}, names),
    );
  };
  const groups = Map.groupBy(all, ({ kind, health, state }) => JSON.stringify([kind, health, state]));
  return [el("h2", {}, "Ports, fans and power supplies"), el("ul", {}, [...groups].map(line))];
}

function gpu(row) {
  const { memory_bytes: memory, memory_used_bytes: used, utilization_percent: busy, ecc } = row;
  const shares = row.shares.map((share) => `${number(share.free)} of ${number(share.count)} ${share.profile ?? share.resource ?? "shares"} free`);
  const errors = ["uncorrected", "corrected"].filter((kind) => ecc[kind]).map((kind) => plural(ecc[kind], `${kind} error`));
  const why = row.clock_reason && row.clock_reason !== "none" ? ` (${row.clock_reason.replaceAll("_", " ")})` : "";
  const limit = row.power_limit_watts ? ` of ${number(row.power_limit_watts)}` : "";
  const facts = [
    ["Clock", row.clock_mhz != null && `${number(row.clock_mhz)} MHz${why}`],
    ["Power", row.power_watts != null && `${number(row.power_watts)}${limit} W`],
    ["Used by", row.users.join(", ")],
    ["Sharing", row.sharing && row.sharing !== "whole" && [row.sharing, ...shares].join(" · ")],
    ["Index", row.number !== row.index && row.state !== "lost" && `The driver now calls it GPU ${row.index}`],
    ["ECC", errors.join(", ")],
    [["free", "partly free"].includes(row.state) ? "Note" : "Why", !["lost", "cordoned"].includes(row.state) && row.reason],
  ];
  const tone = TONES[row.card];
  return el(
    `article.card.gpu${tone ? ".failed" : ""}`,
    { "data-key": row.pci ?? row.uuid, "data-health": tone },
    el(".line", {}, el("h2", {}, `GPU ${row.number ?? ""}`), el("span.quiet", {}, row.sku), el("span.tag", {}, el("i.pip", { "data-state": row.card }), row.card === "cordoned" ? row.reason : row.card)),
    row.state === "lost" ? el("p.cause", {}, `It is lost (${row.reason.replaceAll("_", " ")}).`) : tone && el("p.cause", {}, row.fault.cause),
    Object.entries(row.temperatures).map(temperature),
    busy != null && meter("Load", `${busy}%`, busy / 100),
    used != null && memory ? meter("Memory", `${gibibytes(used)}/${gibibytes(memory)} GiB`, used / memory) : null,
    facts.filter(([, value]) => value).map(([title, value]) => el(".fact", {}, el("span.quiet", {}, title), el("span", {}, value))),
    el("p.identity", {}, [row.pci, row.uuid].filter(Boolean).join("  ")),
  );
}

const clamp = (share) => Math.min(Math.max(share, 0), 1);

function meter(title, words, share, health, ...ticks) {
  const bar = el(".bar", {}, el("i", { "--share": clamp(share) }));
  return el(".meter", { "data-health": health }, el("span.quiet", {}, title), el(".scale", {}, bar, ticks), el("b", {}, health && health !== "healthy" && mark(health), words));
}

function temperature([sensor, reading]) {
  const levels = ["critical", "warning"].filter((level) => reading[level] != null);
  const hottest = Math.max(100, (reading.critical ?? 0) + 12);
  const share = (celsius) => clamp((celsius - COLDEST) / (hottest - COLDEST));
  const tick = (level) => el("span.tick", { "data-health": level, "--share": share(reading[level]), title: `${level} at ${reading[level]} °C` }, el("span", {}, number(reading[level])));
  const health = levels.find((level) => reading.celsius >= reading[level]) ?? (levels.length ? "healthy" : null);
  return meter(sensor === "core" ? "Core temp" : "Mem temp", `${Math.round(reading.celsius)} °C`, share(reading.celsius), health, ...levels.map(tick));
}
