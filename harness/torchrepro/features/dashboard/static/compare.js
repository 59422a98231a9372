"use strict";

// What each cell did between two stacks is decided by model/transitions.py, and looked up here.
// Only model/time_changes.py's rule for step times is ported, and a test holds the two equal.
const CLOCKS = [
  { key: "time", words: "wall time", smallest: 1.15, gap: 0 },
  { key: "kernels", words: "kernel time", smallest: 1.1, gap: 5e-6 },
];
const TITLES = {
  "broke": "Breaks",
  "first failure": "Fails, and did not run on the first",
  "changed": "Fails differently",
  "lost": "Ran only on the first",
  "unchecked": "No longer checked",
  "rejudged": "Judged differently, by another version of the judge",
  "undecided": "Could not be compared",
  "fixed": "Gets fixed",
  "slower": "Slower",
  "backend": "Another backend",
  "still fails": "Fails on both",
  "added": "Ran only on the second",
  "faster": "Faster",
  "still passes": "Passes on both",
};
const FOLDED = ["still fails", "added", "faster", "still passes"];
const [BEST, LOW, MEDIAN, HIGH] = [0, 1, 2, 3];
const form = document.getElementById("filters");

const deviceOf = (mode) => mode.split("-")[0];
const bothTimed = ({ before, after }, { key }) => before?.[key] && after?.[key] && before.conditions === after.conditions;

function sameHardware(a, b, mode) {
  const part = deviceOf(mode) === "cuda" ? "GPU" : "CPU";
  return a.facts[part] === b.facts[part];
}

function median(values) {
  const sorted = [...values].sort((x, y) => x - y);
  return (sorted[(sorted.length - 1) >> 1] + sorted[sorted.length >> 1]) / 2;
}

function noiseThreshold(pairs, { key, smallest }) {
  if (pairs.length < 8) return smallest;
  const scatters = [BEST, MEDIAN].map((part) => {
    const logs = pairs.map(({ before, after }) => Math.log(after[key][part] / before[key][part]));
    const middle = median(logs);
    return 1.4826 * median(logs.map((each) => Math.abs(each - middle)));
  });
  return Math.max(smallest, Math.min(Math.exp(4 * Math.max(...scatters)), 2));
}

function isSlower(fast, slow, threshold) {
  return slow[LOW] > fast[HIGH] && Math.min(slow[MEDIAN] / fast[MEDIAN], slow[BEST] / fast[BEST]) > threshold;
}

// The clocks by which a cell got slower, and those by which it got faster.
function clocksMoved(pair, thresholds) {
  return [[pair.before, pair.after], [pair.after, pair.before]].map(([fast, slow]) => CLOCKS.filter((clock, place) => {
    const { key, gap } = clock;
    return bothTimed(pair, clock) && isSlower(fast[key], slow[key], thresholds[place]) && slow[key][MEDIAN] - fast[key][MEDIAN] > gap;
  }));
}

// A cell can be in several groups, as in `torchrepro compare`.
function groupsOf(pair) {
  const { before, after } = pair;
  const transition = DATA.transitions[`${before?.behaviour ?? 0} ${after?.behaviour ?? 0}`];
  const others = [
    pair.slower.length ? "slower" : pair.faster.length && "faster",
    before?.backend && after?.backend && before.backend !== after.backend && "backend",
  ].filter(Boolean);
  return transition === "still passes" && others.length ? others : [transition, ...others];
}

function side(row, stack, mode) {
  const cell = cellOf(row, stack, mode);
  const state = cell?.state ?? "not-run";
  const sign = el("span", { class: `sign ${state}`, "aria-hidden": true }, DATA.states[state].sign);
  const word = DATA.states[state].word + (failed(cell) ? ` ${cell.outcome}` : "");
  if (!cell) return el("td", {}, sign, ` ${word}`);
  const facts = [cell.median && seconds(cell.median), cell.backend].filter(Boolean).join(", ");
  return el(
    "td", {}, sign, " ", el("a", { href: cellUrl(row, stack, mode) }, word), " ",
    el("span", { class: "quiet" }, facts), cell.why && el("p", { class: "detail" }, cell.why),
    cell.kernels && el("p", { class: "detail" }, `Kernels: ${seconds(cell.kernels[MEDIAN])}${cell.longest ? `, the longest ${cell.longest}` : ""}`),
  );
}

function sides(first, a, b, rows) {
  const head = el("tr", {}, [first, a.name, b.name].map((name) => el("th", { scope: "col" }, name)));
  return el("table", { class: "plain sides" }, el("thead", {}, head), el("tbody", {}, rows));
}

function section(group, members, a, b) {
  const heading = el("h2", {}, `${TITLES[group]} `, el("span", { class: "quiet" }, members.length));
  const details = el("details", { "data-group": group }, el("summary", {}, heading));
  const fill = () => {
    if (details.querySelector("table")) return;
    const rows = members.map((pair) => {
      const { row, mode } = pair;
      const clocks = pair.after?.kernels && pair[group]?.map((clock) => clock.words).join(" and ");
      const cell = el("span", { class: "quiet" }, `${row.variant}, ${DATA.modes[mode]}${clocks ? `: ${clocks}` : ""}`);
      return el("tr", {}, el("th", { scope: "row" }, row.case, cell), side(row, a, mode), side(row, b, mode));
    });
    details.append(sides("Cell", a, b, rows));
  };
  details.addEventListener("toggle", fill);
  if ((details.open = !FOLDED.includes(group))) fill();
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
  const pairs = DATA.rows.flatMap((row) => {
    return Object.keys(DATA.modes).map((mode) => ({ row, mode, before: cellOf(row, a, mode), after: cellOf(row, b, mode) }));
  });
  const [cpu, cuda] = ["cpu", "cuda"].map((device) => CLOCKS.map((clock) => {
    return noiseThreshold(pairs.filter((pair) => deviceOf(pair.mode) === device && bothTimed(pair, clock)), clock);
  }));
  const groups = new Map(Object.keys(TITLES).map((group) => [group, []]));
  for (const pair of pairs) {
    [pair.slower, pair.faster] = clocksMoved(pair, deviceOf(pair.mode) === "cuda" ? cuda : cpu);
    for (const group of groupsOf(pair)) groups.get(group)?.push(pair);
  }
  const size = (group) => groups.get(group).length;
  const common = pairs.filter(({ before, after }) => ran(before) && ran(after)).length;
  const onlyNew = pairs.filter(({ before, after }) => !ran(before) && failed(after));
  summary.textContent = [
    !common ? "No cell ran on both." : `Of ${counted(common, "cell")} that ran on both: ${size("broke")} broken, ${size("fixed")} fixed, ${size("slower")} slower.`,
    size("lost") && `${counted(size("lost"), "cell")} did not run on the second.`,
    size("changed") && `The second fails differently in ${counted(size("changed"), "cell")}.`,
    onlyNew.length && `The second also fails ${counted(onlyNew.length, "cell")} that did not run on the first.`,
    a.facts.judge !== b.facts.judge && `The judge's version changed from ${a.facts.judge} to ${b.facts.judge}, which alone could explain another verdict in ${counted(size("rejudged"), "cell")}.`,
    size("undecided") && `${counted(size("undecided"), "cell")} could not be compared.`,
    b.modes.some((mode) => !sameHardware(a, b, mode)) && "Times from different hardware are not compared.",
  ].filter(Boolean).join(" ");
  const sections = [...groups].filter(([, members]) => members.length);
  document.getElementById("sides").replaceChildren(
    facts(a, b),
    ...sections.map(([group, members]) => section(group, members, a, b)),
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
