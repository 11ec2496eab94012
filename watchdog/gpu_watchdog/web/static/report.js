// The report's view: the figures of `gpu-watchdog report`, and their plot over time.

import { address, linkTo } from "./address.js";
import { byId, draw, el, number, plural } from "./dom.js";
import { empty, figure, nodeLink } from "./lists.js";
import { plot, table } from "./plot.js";

export const DEFAULT_PERIOD = "7d";
const PERIODS = { "1d": "Day", "7d": "Week", "30d": "30 days", "90d": "90 days", "365d": "Year" };
const [HOUR, DAY] = [3600, 86400];
const ROWS = 10;

const hours = (value) => value.toLocaleString("en", { maximumFractionDigits: Math.abs(value) >= 100 ? 0 : 1 });
const date = (iso, parts) => new Date(iso).toLocaleString("en-GB", parts);
const [DATE, TIME] = [{ day: "numeric", month: "short" }, { hour: "2-digit", minute: "2-digit" }];

function duration(seconds) {
  const [size, unit] = [[DAY, "d"], [HOUR, "h"], [60, "min"]].find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${(seconds / size).toLocaleString("en", { maximumFractionDigits: seconds < 10 * size ? 1 : 0 })}\u00a0${unit}`;
}

export function showPeriods(isShown) {
  byId("periods").hidden = !isShown;
  const chosen = address().since ?? DEFAULT_PERIOD;
  const links = Object.entries(PERIODS).map(([since, words]) => [{ href: linkTo({ since }), "aria-current": since === chosen && "true" }, words]);
  draw(byId("periods"), links, () => links.map((link) => el("a.chip", ...link)));
}

export function showReport(report) {
  document.title = "Report · GPU watchdog";
  draw(byId("coverage"), report, coverage);
  draw(byId("totals"), totals(report), (all) => all.map(figure));
  draw(byId("plots"), report, plots);
  draw(byId("breakdowns"), report, breakdowns);
}

function coverage({ start, nodes, open_faults, recorded_since, previous, observed_hours, notes }) {
  const sentences = [`Since ${date(start, { ...DATE, year: "numeric", ...TIME, timeZoneName: "short" })}: ${plural(nodes, "node")}, ${plural(open_faults, "fault")} still open.`];
  if (recorded_since && !previous) sentences.push(`Faults have been recorded for ${duration(observed_hours * HOUR)}, so there is no period before.`);
  if (previous && !previous.partial) sentences.push("Each + or − is the change from the period before.");
  if (previous?.partial) sentences.push(`Only ${duration(previous.observed_hours * HOUR)} of the period before was recorded, so it is not compared.`);
  return [el("p.quiet", {}, sentences.join(" ")), ...notes.map((note) => el("p.notice", {}, note))];
}

function totals(report) {
  const previous = report.previous?.partial ? null : report.previous;
  const total = (title, field, words, after) => {
    const [now, before] = [report[field], previous?.[field]];
    let note = "";
    if (before != null) {
      const percent = Math.round((100 * Math.abs(now - before)) / before);
      const change = now == null ? "" : now === before ? "The same as " : `${now > before ? "Up" : "Down"} ${before && percent ? `${number(percent)}% ` : ""}from `;
      note = `${change}${words(before)} before`;
    }
    return [title, now == null ? "–" : words(now), after, note];
  };
  return [
    total("Faults", "faults", number, report.warnings ? `and ${plural(report.warnings, "warning")}` : null),
    total("GPU-hours lost", "gpu_hours_lost", hours),
    total("Time between failures", "mtbf_hours", (value) => duration(value * HOUR), report.mtbf_hours == null ? null : "in the fleet"),
    total("Time to repair", "mttr_seconds", duration, report.mttr_seconds == null ? null : "on average"),
  ];
}

function plots({ series, step_seconds: step }) {
  const when = { short: (iso) => date(iso, step * series.length <= DAY ? TIME : DATE), full: (iso) => date(iso, { ...DATE, ...TIME }) };
  // A period is cut into equal steps, so 90 days have 13 that are each nearly a week.
  const unit = Object.entries({ hour: HOUR, day: DAY, week: 7 * DAY }).find(([, size]) => Math.abs(step / size - 1) < 0.02);
  const each = `per ${unit?.[0] ?? duration(step)}`;
  return [
    plot(`Faults ${each}`, series, [{ field: "faults", name: "Faults", tone: "critical", words: number }, { field: "warnings", name: "Warnings", tone: "warning", words: number }], when),
    plot(`GPU-hours lost ${each}`, series, [{ field: "gpu_hours_lost", name: "GPU-hours lost", words: hours }], when),
  ];
}

function breakdowns(report) {
  if (!report.by_kind.length) return el("section.card", {}, empty("No faults were recorded in this period."));
  const named = (row) => row.name ?? "unknown";
  const kinds = (row) => el("p.quiet", {}, row.kinds.join(", "));
  const lists = [
    ["By kind", "Kind", report.by_kind, named],
    ["By SKU", "SKU", report.by_sku, named],
    ["By rack", "Rack", report.by_rack, named],
    ["By driver", "Version", report.by_driver, named],
    ["Worst nodes", "Node", report.worst_nodes, (row) => el("", {}, nodeLink(row.name), kinds(row))],
    ["Worst cards", "Card", report.worst_cards, (row) => el("", {}, nodeLink(row.node), el("p.identity", {}, row.name), kinds(row))],
    ["Worst components", "Component", report.worst_components, (row) => el("", {}, nodeLink(row.node), el("p", {}, row.name), kinds(row))],
  ];
  return [...lists.filter(([, , rows]) => rows.some((row) => row.name)).map(breakdown), report.by_remedy.length > 0 && remedies(report)];
}

function remedies({ by_remedy: rungs, left_to_person: left }) {
  return el(
    "section.card.breakdown",
    { "data-key": "Remedies" },
    el("h2", {}, "Remedies"),
    table(["Step", "Tried", "Cured"], rungs.map((rung) => [rung.step, number(rung.tried), number(rung.cured)])),
    el("p.quiet", {}, `Left to a person after these: ${plural(left, "fault")}.`),
  );
}

function breakdown([title, head, rows, name]) {
  const cell = (row, field, words) => {
    const change = row[`${field}_change`];
    const size = change ? words(Math.abs(change)) : "0";
    return el("", {}, words(row[field]), size !== "0" && el("p.quiet", {}, `${change > 0 ? "+" : "−"}${size}`));
  };
  const part = (some) =>
    table([head, "Faults", "Warnings", "GPU-h lost"], some.map((row) => [name(row), cell(row, "faults", number), cell(row, "warnings", number), cell(row, "gpu_hours_lost", hours)]));
  const rest = rows.slice(ROWS);
  return el("section.card.breakdown", { "data-key": title }, el("h2", {}, title), part(rows.slice(0, ROWS)), rest.length > 0 && el("details", {}, el("summary", {}, `${number(rest.length)} more`), part(rest)));
}
