// A fault or an outbreak as one entry: the cause and the next step, with the rest behind a disclosure.

import { toNode } from "./address.js";
import { ago, byName, el, number, plural } from "./dom.js";
import { empty, mark, nodeLink, remedyTag, serviceTags } from "./lists.js";

const MOST_NODES = 100;

export const noFaults = (isUnknown) => empty(isUnknown ? "Unknown: there may be faults that cannot be seen now." : "No open faults.");

const entry = (key, { severity, since }, heading, ...parts) =>
  el("article.fault", { "data-key": key, "data-health": severity }, el(".line", {}, mark(severity), heading, ago(since)), ...parts);
const nextStep = (step) => step && el("p.next", {}, el("b", {}, "Next step: "), el("span", {}, step));
const tags = (severity, ...others) => el(".tags", {}, el("span.tag.toned", {}, severity), ...others);
const tag = (words) => el("span.tag", {}, words);

/** `incidents` are those of its node. */
export function faultEntry(fault, incidents, { named, outbreak } = {}) {
  const own = incidents.filter((row) => fault.incidents.includes(row.incident));
  const isCordoned = !fault.takes_jobs && /^cordoned/.test(fault.cordon);
  return entry(
    fault.id,
    fault,
    named ? nodeLink(fault.node) : el("b", {}, fault.rule),
    el("p.cause", {}, fault.cause),
    tags(fault.severity, serviceTags(fault.takes_jobs, fault.cordon, isCordoned), remedyTag(fault.remedy), fault.silenced && tag("silenced"), fault.flapping && tag("flapping")),
    outbreak && el("p.scope", {}, `It is part of an outbreak: ${outbreak.scope}.`),
    named && fault.remedy && el("p.remedy", {}, [fault.remedy.summary, fault.remedy.waits].filter(Boolean).join(" ")),
    nextStep(fault.next_step),
    el(
      "details",
      {},
      el("summary", {}, plural(own.length, "incident")),
      el("ul", {}, own.map((row) => el("li.incident", { "data-key": row.incident }, el("code", {}, row.rule), " ", row.message))),
      fault.ends && el("p.quiet.ends", {}, `The fault ends ${fault.ends}`),
    ),
  );
}

/** `shown` are those of its nodes that pass the filter. */
export function outbreakEntry(outbreak, shown) {
  const serving = new Set(outbreak.taking_jobs);
  const needing = new Set(outbreak.needing_person);
  const names = shown.toSorted((a, b) => serving.has(b) - serving.has(a) || needing.has(b) - needing.has(a) || byName(a, b));
  const link = (name) => el("a.name", { ...toNode(name), "data-key": name }, name, serving.has(name) && el("span.quiet", {}, "\u00a0takes jobs"), needing.has(name) && el("span.quiet", {}, "\u00a0needs a person"));
  return entry(
    outbreak.id,
    outbreak,
    el("b.scope", {}, outbreak.scope),
    el("p.cause", {}, el("span.quiet", {}, "Such as: "), outbreak.cause),
    tags(outbreak.severity, serving.size > 0 && el("span.tag.serving", {}, `${number(serving.size)} still ${serving.size === 1 ? "takes" : "take"} jobs`), needing.size > 0 && el("span.tag.person", {}, `${number(needing.size)} ${needing.size === 1 ? "needs" : "need"} a person`), tag("outbreak")),
    nextStep(outbreak.next_step),
    el(
      "details",
      {},
      el("summary", {}, plural(names.length, "node"), names.length < outbreak.nodes.length && " in this view"),
      el(".links", {}, names.slice(0, MOST_NODES).map(link)),
      names.length > MOST_NODES && el("p.quiet", {}, `Search to see the other ${number(names.length - MOST_NODES)}.`),
    ),
  );
}

/** A cordon that no incident asks for. */
export function orphanEntry(row, named) {
  return entry(
    `cordon ${row.node}`,
    row,
    named ? nodeLink(row.node) : el("b", {}, "Cordon"),
    row.message && el("p.cause", {}, row.message),
    tags(row.severity, tag(row.cordon)),
    row.ends && el("p.quiet.ends", {}, `It ends ${row.ends}`),
  );
}
