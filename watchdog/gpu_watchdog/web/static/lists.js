// Small parts that the views share.

import { toNode } from "./address.js";
import { ago, el } from "./dom.js";

const WHOLE_FLEET = "_fleet";
const TONES = [
  [/^task\.completed$/, "info"], // It may have passed or failed.
  [/\.(recovered|converged|restored|resolved|released|reporting|passed|ended|available|readable|completed)$/, "healthy"],
  [/\.(cordoned|lost|failed|down|exhausted|required)$/, "critical"],
  [/\.(opened|crossed|errors|logged|narrowed|pending|silent|unavailable|unhealthy|unreadable|degraded|flapped|lagging|diverged)$|^slowdown/, "warning"],
];

/** Each health has a shape as well as a colour. */
export const mark = (health) => el("i.mark", { "data-health": health, "aria-hidden": "true" });
export const empty = (words) => el("p.empty", {}, words);
export const nodeLink = (name) => (name === WHOLE_FLEET ? el("b", {}, "The fleet") : el("a.name", toNode(name), name));

/** Only a cordon that is in force has stripes. */
export function serviceTags(takesJobs, cordon, isCordoned) {
  const tags = [takesJobs && el("span.tag.serving", {}, "still takes jobs"), cordon && el(isCordoned ? "span.tag.cordon" : "span.tag", {}, cordon)];
  return tags.filter(Boolean);
}

/** Only for a node that has a ladder. */
export const remedyTag = (remedy) => Boolean(remedy?.stage) && el(remedy.needs_person ? "span.tag.person" : "span.tag.mending", {}, remedy.state);

export function figure([title, value, after, note, health]) {
  return el(
    ".card.figure",
    { "data-health": health },
    el("h2", {}, title),
    el("p", {}, el("strong", {}, value), after && el("span.quiet", {}, ` ${after}`)),
    el("p.quiet", {}, note),
  );
}

export function timeline(events, named, isOld) {
  if (!events.length) return el("li.empty", {}, isOld ? "Unknown: the events cannot be read." : "The bus holds no events.");
  return events.map((event) =>
    el(
      "li",
      { "data-key": `${event.time} ${event.node} ${event.type}` },
      mark(TONES.find(([types]) => types.test(event.type))?.[1] ?? "info"),
      el(".what", {}, named && nodeLink(event.node), el("code", {}, event.type)),
      el("p", {}, event.summary),
      ago(event.time),
    ),
  );
}
