"use strict";

// model/time_changes.py's rule for step times is ported here, and a test holds the two equal.
const CLOCKS = [
  { key: "time", words: "wall time", smallest: 1.15, gap: 0 },
  { key: "kernels", words: "kernel time", smallest: 1.1, gap: 5e-6 },
];
const TITLES = {
  "broke": "Newly failing",
  "changed": "Failing in another way",
  "lost": "No longer checked",
  "rejudged": "Judged differently, by another version of the judge",
  "undecided": "Could not be compared",
  "fixed": "Fixed",
  "slower": "Slower",
  "backend": "Changed backend",
  "still fails": "Fails on both",
  "added": "New coverage",
  "faster": "Faster",
  "still passes": "Passes on both",
};
const SHOWN_WITH = { "first failure": "broke", "unchecked": "lost" };
const FOLDED = ["still fails", "added", "faster", "still passes"];
const [BEST, LOW, MEDIAN, HIGH] = [0, 1, 2, 3];
const form = document.getElementById("filters");

const timesOf = ({ row, mode }, stack) => TIMES[`${row.at} ${mode.at} ${stack.at}`];
const bothTimed = ({ times: [before, after] }, { key }) => before?.[key] && after?.[key] && before.conditions === after.conditions;

function sameHardware(a, b, mode) {
  const part = mode.device === "cuda" ? "GPU" : "CPU";
  return a.facts[part] === b.facts[part];
}

function median(values) {
  const sorted = [...values].sort((x, y) => x - y);
  return (sorted[(sorted.length - 1) >> 1] + sorted[sorted.length >> 1]) / 2;
}

function noiseThreshold(pairs, { key, smallest }) {
  if (pairs.length < 8) return smallest;
  const scatters = [BEST, MEDIAN].map((part) => {
    const logs = pairs.map(({ times: [before, after] }) => Math.log(after[key][part] / before[key][part]));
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
  return [pair.times, [...pair.times].reverse()].map(([fast, slow]) => CLOCKS.filter((clock, place) => {
    const { key, gap } = clock;
    return bothTimed(pair, clock) && isSlower(fast[key], slow[key], thresholds[place]) && slow[key][MEDIAN] - fast[key][MEDIAN] > gap;
  }));
}

// A cell can be in several groups, as in `torchrepro compare`.
function groupsOf(pair) {
  const { before, after } = pair;
  const transition = SHOWN_WITH[pair.transition] ?? pair.transition;
  const others = [
    pair.slower.length ? "slower" : pair.faster.length && "faster",
    before.backend && after.backend && before.backend !== after.backend && "backend",
  ].filter(Boolean);
  return transition === "still passes" && others.length ? others : [transition, ...others];
}

function side(pair, stack) {
  const [cell, times] = [cellOf(pair.row, pair.mode, stack), timesOf(pair, stack)];
  const state = cell.outcome && cell.state !== "other-device" ? cell.state : "not-run";
  const sign = el("span", { class: `sign ${state}`, "aria-hidden": true }, DATA.states[state].sign);
  const word = DATA.states[state].word + (failed(cell) ? ` ${cell.outcome}` : "");
  if (state === "not-run") return el("td", {}, sign, ` ${word}`);
  const facts = [times && seconds(times.median), times?.disturbed && "disturbed", cell.backend].filter(Boolean).join(", ");
  return el(
    "td", {}, sign, " ", el("a", { href: cellUrl(pair.row, pair.mode, stack) }, word), " ",
    el("span", { class: "quiet" }, facts), cell.why && el("p", { class: "detail" }, cell.why),
    times?.kernels && el("p", { class: "detail" }, `Kernels: ${seconds(times.kernels[MEDIAN])}${times.longest ? `, the longest ${times.longest}` : ""}`),
  );
}

function sides(first, a, b, rows) {
  const head = el("tr", {}, [first, a.name, b.name].map((name) => el("th", { scope: "col" }, name)));
  return el("table", { class: "plain sides" }, el("thead", {}, head), el("tbody", {}, rows));
}

function section(group, members, a, b) {
  const heading = el("h2", {}, `${TITLES[group]} `, el("span", { class: "quiet" }, members.length));
  const line = (pair) => {
    const { row, mode } = pair;
    const clocks = pair.times[1]?.kernels && pair[group]?.map((clock) => clock.words).join(" and ");
    const cell = el("span", { class: "quiet" }, `${row.variant}, ${mode.name}${clocks ? `: ${clocks}` : ""}`);
    const edited = isEdited(pair) && el("span", { class: "tag stale" }, "case edited");
    return el("tr", {}, el("th", { scope: "row" }, row.case.name, cell, edited), side(pair, a), side(pair, b));
  };
  const table = () => sides("Cell", a, b, members.map(line));
  return lazyDetails(group, { "data-group": group }, heading, table, !FOLDED.includes(group));
}

function facts(a, b) {
  const rows = Object.keys(a.facts).filter((name) => a.facts[name] || b.facts[name]).map((name) => {
    const look = a.facts[name] === b.facts[name] ? "span" : "mark";
    const values = [a, b].map((stack) => el("td", {}, el(look, {}, stack.facts[name] ?? "none")));
    return el("tr", {}, el("th", { scope: "row" }, name), values);
  });
  return sides("Stack", a, b, rows);
}

function compare(a, b) {
  const pairs = pairsOf(a, b);
  for (const pair of pairs) pair.times = [timesOf(pair, a), timesOf(pair, b)];
  const [cpu, cuda] = ["cpu", "cuda"].map((device) => CLOCKS.map((clock) => {
    return noiseThreshold(pairs.filter((pair) => pair.mode.device === device && bothTimed(pair, clock)), clock);
  }));
  const groups = new Map(Object.keys(TITLES).map((group) => [group, []]));
  for (const pair of pairs) {
    [pair.slower, pair.faster] = clocksMoved(pair, pair.mode.device === "cuda" ? cuda : cpu);
    for (const group of groupsOf(pair)) groups.get(group)?.push(pair);
  }
  return { groups, move: judgeMove(pairs, b, groups.get("slower").length) };
}

function draw(chosen) {
  const [a, b] = ["a", "b"].map((name) => stackCalled(chosen.get(name)));
  const summary = document.getElementById("summary");
  if (!a || !b || a === b) {
    summary.textContent = DATA.stacks.length < 2 ? "It takes two stacks with results." : "Choose two different stacks.";
    return document.getElementById("sides").replaceChildren();
  }
  const { groups, move } = compare(a, b);
  const gains = ["fixed", "slower", "faster"].filter((group) => groups.get(group).length);
  const remarks = [
    gains.length && `${gains.map((group) => `${groups.get(group).length} ${group}`).join(", ")}.`,
    b.newer.includes(a.at) && "This goes from a newer release to an older one.",
    a.facts.judge !== b.facts.judge && `The judge's version changed from ${a.facts.judge} to ${b.facts.judge}, so a different verdict on values says nothing of the stack.`,
    b.modes.some((mode) => !sameHardware(a, b, DATA.modes[mode])) && "The hardware differs, which alone can change a result. Times are not compared.",
  ];
  summary.replaceChildren(verdictTag(move), ` ${move.conclusion} `, remarks.filter(Boolean).join(" "));
  const sections = [...groups].filter(([, members]) => members.length);
  document.getElementById("sides").replaceChildren(
    facts(a, b),
    ...sections.map(([group, members]) => section(group, members, a, b)),
    el("p", { class: "quiet" }, "The same in a terminal: ", el("code", {}, `torchrepro compare ${a.slug} ${b.slug}`)),
  );
}

// A side that the address leaves open is filled so that the move goes from old to new.
function defaultSides() {
  const given = new URLSearchParams(location.search);
  const [a, b] = ["a", "b"].map((name) => stackCalled(given.get(name)));
  const other = (stack) => DATA.stacks.find((each) => each !== stack);
  if (a) return [a, DATA.stacks[a.newer.at(-1)] ?? other(a)];
  const to = b ?? DATA.stacks.find((each) => each.previous !== null) ?? DATA.stacks[0];
  return [to && (DATA.stacks[to.previous] ?? other(to)), to];
}

const { a: from, b: to } = form.elements;
defaultSides().forEach((stack, place) => offerStacks([from, to][place], stack));
document.getElementById("swap").onclick = () => {
  [from.value, to.value] = [to.value, from.value];
  form.dispatchEvent(new Event("input"));
};
bindToUrl(form, draw);
