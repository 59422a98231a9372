"use strict";

const LEAST_RATIO = 1.25;
const FOLDED = ["Fails on both", "Ran only on the second", "Faster", "Passes on both"];
const GROUPS = ["Breaks", "Fails differently", "Ran only on the first", "No longer checked", "Gets fixed", "Slower", "Another backend", ...FOLDED];
const form = document.getElementById("filters");

function sameHardware(a, b, mode) {
  const part = mode.startsWith("cuda") ? "GPU" : "CPU";
  return a.facts[part] === b.facts[part];
}

const bothTimed = (before, after) => before?.time && after?.time && before.basis === after.basis;
const middle = (values) => [...values].sort((x, y) => x - y)[values.length >> 1];

// The least ratio that counts, as in `torchrepro compare`: how all the cells' ratios scatter.
function noise(a, b, device) {
  const modes = Object.keys(DATA.modes).filter((mode) => mode.startsWith(device));
  const logs = DATA.rows
    .flatMap((row) => modes.map((mode) => [cellOf(row, a, mode), cellOf(row, b, mode)]))
    .filter((pair) => bothTimed(...pair))
    .map(([before, after]) => Math.log(after.time[1] / before.time[1]));
  if (logs.length < 8) return 1;
  const centre = middle(logs);
  return Math.min(Math.exp(4 * 1.4826 * middle(logs.map((each) => Math.abs(each - centre)))), 2);
}

// A time is [lower quartile, median, upper quartile]. The two middle halves must lie well apart.
function isSlower(before, after, least) {
  return after.time[0] > before.time[2] * LEAST_RATIO && after.time[1] > before.time[1] * least;
}

function groupOf(before, after, least) {
  if (!ran(before)) return ran(after) ? "Ran only on the second" : null;
  if (!ran(after)) return "Ran only on the first";
  const judged = before.outcome === "wrong" || (before.outcome === "pass" && before.state !== "unchecked");
  if (judged && after.state === "unchecked") return "No longer checked";
  if (failed(before) !== failed(after)) return failed(after) ? "Breaks" : "Gets fixed";
  if (failed(after)) {
    return before.outcome === after.outcome && before.why === after.why ? "Fails on both" : "Fails differently";
  }
  if (bothTimed(before, after)) {
    if (isSlower(before, after, least)) return "Slower";
    if (isSlower(after, before, least)) return "Faster";
  }
  return before.backend === after.backend ? "Passes on both" : "Another backend";
}

function side(row, stack, mode) {
  const cell = cellOf(row, stack, mode);
  const state = cell?.state ?? "not-run";
  const sign = el("span", { class: `sign ${state}`, "aria-hidden": true }, DATA.states[state].sign);
  const word = DATA.states[state].word + (failed(cell) ? ` ${cell.outcome}` : "");
  if (!cell) return el("td", {}, sign, ` ${word}`);
  const facts = [cell.time && seconds(cell.time[1]), cell.backend].filter(Boolean).join(", ");
  return el(
    "td", {}, sign, " ", el("a", { href: cellUrl(row, stack, mode) }, word), " ",
    el("span", { class: "quiet" }, facts), cell.why && el("p", { class: "detail" }, cell.why),
  );
}

function sides(first, a, b, rows) {
  const head = el("tr", {}, [first, a.name, b.name].map((name) => el("th", { scope: "col" }, name)));
  return el("table", { class: "plain sides" }, el("thead", {}, head), el("tbody", {}, rows));
}

function section(title, members, a, b, open) {
  const heading = el("h2", {}, `${title} `, el("span", { class: "quiet" }, members.length));
  const details = el("details", {}, el("summary", {}, heading));
  const fill = () => {
    if (details.querySelector("table")) return;
    const rows = members.map(([row, mode]) => {
      const cell = el("span", { class: "quiet" }, `${row.variant}, ${DATA.modes[mode]}`);
      return el("tr", {}, el("th", { scope: "row" }, row.case, cell), side(row, a, mode), side(row, b, mode));
    });
    details.append(sides("Cell", a, b, rows));
  };
  details.addEventListener("toggle", fill);
  if ((details.open = open)) fill();
  return details;
}

function facts(a, b) {
  const rows = Object.keys(a.facts).filter((name) => a.facts[name] || b.facts[name]).map((name) => {
    const look = a.facts[name] === b.facts[name] ? "span" : "mark";
    const values = [a, b].map((stack) => el("td", {}, el(look, {}, stack.facts[name] ?? "none")));
    return el("tr", {}, el("th", { scope: "row" }, name), values);
  });
  return sides("Stack", a, b, rows);
}

function draw(chosen) {
  const [a, b] = ["a", "b"].map((name) => DATA.stacks.find((stack) => stack.slug === chosen.get(name)));
  const summary = document.getElementById("summary");
  if (!a || !b || a === b) {
    summary.textContent = DATA.stacks.length < 2 ? "It takes two stacks with results." : "Choose two different stacks.";
    return document.getElementById("sides").replaceChildren();
  }
  const groups = new Map(GROUPS.map((title) => [title, []]));
  const modes = Object.keys(DATA.modes);
  const [cpu, cuda] = ["cpu", "cuda"].map((device) => (sameHardware(a, b, device) ? noise(a, b, device) : Infinity));
  for (const row of DATA.rows) {
    for (const mode of modes) {
      groups.get(groupOf(cellOf(row, a, mode), cellOf(row, b, mode), mode.startsWith("cuda") ? cuda : cpu))?.push([row, mode]);
    }
  }
  const size = (title) => groups.get(title).length;
  const common = GROUPS.filter((title) => !title.startsWith("Ran only")).reduce((sum, title) => sum + size(title), 0);
  const onlyNew = groups.get("Ran only on the second").filter(([row, mode]) => failed(cellOf(row, b, mode)));
  summary.textContent = [
    !common ? "No cell ran on both." : `Of ${counted(common, "cell")} that ran on both: ${size("Breaks")} broken, ${size("Gets fixed")} fixed, ${size("Slower")} slower.`,
    size("Ran only on the first") && `${counted(size("Ran only on the first"), "cell")} did not run on the second.`,
    onlyNew.length && `The second also fails ${counted(onlyNew.length, "cell")} that did not run on the first.`,
    b.modes.some((mode) => !sameHardware(a, b, mode)) && "Times from different hardware are not compared.",
  ].filter(Boolean).join(" ");
  const sections = [...groups].filter(([, members]) => members.length);
  document.getElementById("sides").replaceChildren(
    facts(a, b),
    ...sections.map(([title, members]) => section(title, members, a, b, !FOLDED.includes(title))),
  );
}

const { a: from, b: to } = form.elements;
for (const select of [from, to]) {
  for (const stack of DATA.stacks) select.add(new Option(`${stack.name} on ${stack.hardware}`, stack.slug));
}
// By default, the upgrade to a stack from the one before it on the same hardware.
const target = Math.max(DATA.stacks.findIndex((s) => s.slug === new URLSearchParams(location.search).get("b")), 0);
const others = [...DATA.stacks.slice(target + 1), ...DATA.stacks.slice(0, target).reverse()];
to.selectedIndex = target;
from.value = (others.find((s) => s.hardware === DATA.stacks[target].hardware) ?? others[0])?.slug ?? to.value;
document.getElementById("swap").onclick = () => {
  [from.value, to.value] = [to.value, from.value];
  form.dispatchEvent(new Event("input"));
};
bindToUrl(form, draw);
