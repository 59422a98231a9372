// The grid of cells, and moves between its stacks. What each cell did between two stacks is decided
// by transitions.py and looked up here. `judgeMove` is a port of moves.py, and tests hold
// the two equal on a table of examples and on every pair of published stacks.
"use strict";

for (const list of [DATA.stacks, DATA.modes, DATA.rows]) list.forEach((each, at) => (each.at = at));
for (const row of DATA.rows) row.case = DATA.cases[row.case];

const stackCalled = (slug) => DATA.stacks.find((stack) => stack.slug === slug);
const cellOf = (row, mode, stack) => DATA.looks[row.cells[mode.at][stack.at]];
const cellUrl = (row, mode, stack) => `cases/${row.case.page}.html#${stack.slug}.${row.slug}.${mode.slug}`;
const ran = ({ outcome }) => Boolean(outcome) && outcome !== "skip" && outcome !== "inconclusive";
const failed = (cell) => ran(cell) && cell.outcome !== "pass";
const between = (before, after) => DATA.transitions[before.side][after.side];
const isEdited = ({ before, after }) => Boolean(before.revision && after.revision) && before.revision !== after.revision;

function pairsOf(a, b) {
  const modes = DATA.modes.filter(({ at }) => a.modes.includes(at) || b.modes.includes(at));
  const pairs = [];
  for (const row of DATA.rows) {
    for (const mode of modes) {
      const [before, after] = [cellOf(row, mode, a), cellOf(row, mode, b)];
      const transition = between(before, after);
      if (transition !== "never ran") pairs.push({ row, mode, before, after, transition });
    }
  }
  return pairs;
}

function judgeMove(pairs, to, slower = 0) {
  const count = (test) => pairs.filter(test).length;
  const tally = (groups) => Object.entries(groups).flatMap(([words, members]) => {
    const number = count((pair) => members.includes(pair.transition));
    return number ? [`${number} ${words}`] : [];
  });
  const compared = count(({ before, after }) => ran(before) && ran(after));
  const stillFailing = count(({ before, after }) => failed(before) && failed(after));
  const scope = `${counted(compared, "cell")} ran in both${stillFailing ? `, and ${stillFailing} failed in both` : ""}.`;
  const harms = tally(DATA.harms);
  const doubts = [...tally(DATA.doubts), ...(to.finished ? [] : ["the new run was cut short"])];
  const said = (status, conclusion) => ({ status, conclusion });
  if (harms.length) return said("failed", `Not safe as it stands: ${harms.join(", ")}. ${scope}`);
  if (!doubts.length && pairs.some((pair) => !DATA.notCompared.includes(pair.transition))) {
    return said("ok", `Nothing broke${slower ? `, but ${slower} got slower` : ""}. ${scope}`);
  }
  const why = compared ? `Not known to be safe: ${doubts.join(", ")}. ${scope}` : "No cell ran in both, so nothing can be said.";
  return said("unknown", why);
}

function verdictTag({ status }) {
  const verdict = DATA.verdicts[status];
  return el("span", { class: `verdict ${status}` }, verdict[0].toUpperCase() + verdict.slice(1));
}

function byHardware(stacks) {
  const groups = new Map();
  for (const stack of stacks) groups.set(stack.hardware, [...(groups.get(stack.hardware) ?? []), stack]);
  return groups;
}

// A phone cuts a label's end, so a GPU's starts with what tells it from the others.
function optionOf({ label, card, cudnn }) {
  if (!cudnn) return `${label} · ${card}`;
  const [model, memory = ""] = card.split(/(?= \d+GB)/);
  return `${model} · cuDNN ${cudnn} · ${label.replace(/ with cuDNN [\d.]+/, "")}${memory && ` ·${memory}`}`;
}

function offerStacks(select, chosen) {
  for (const [hardware, stacks] of byHardware(DATA.stacks)) {
    select.append(el("optgroup", { label: hardware }, stacks.map((stack) => new Option(optionOf(stack), stack.slug))));
  }
  if (chosen) select.value = chosen.slug;
}
