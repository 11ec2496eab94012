// What is left of a reading once it is out of date: a known fault stays, and the rest is unknown.

const FAILED = ["lost", "faulty"];
const health = (level) => (level === "critical" ? level : "unknown");
const card = (word) => (FAILED.includes(word) ? word : "unknown");

export function oldFleet(fleet) {
  const node = (row) => ({
    ...row,
    health: health(row.health),
    cards: row.cards.map(card),
    totals: row.totals.map((total) => ({ ...total, free: 0, in_use: 0 })),
  });
  return { ...fleet, isOld: true, nodes: fleet.nodes.map(node) };
}

export function oldNode(node) {
  const components = node.components.map((each) => ({ ...each, health: each.health === "healthy" ? "unknown" : each.health }));
  return { ...node, isOld: true, health: health(node.health), gpus: node.gpus.map((row) => ({ ...row, card: card(row.card) })), components };
}
