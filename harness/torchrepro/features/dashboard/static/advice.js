// The rules of model/advisories/advice.py, which supplies every table and every word.
// A test holds the two equal on each published stack.
"use strict";

const EFFECTS = new Map(ADVICE.effects.map((each, rank) => [each.letter, { ...each, rank }]));
const filled = (sentence, facts) => sentence.replace(/{(\w+)}/g, (_, name) => facts[name]);
const casesOf = (move, ...names) => [...move.effects].filter(([, each]) => names.includes(each.name)).map(([name]) => name);
const measuredStack = (slug) => ADVICE.stacks.find((each) => each.slug === slug);

// `choose` is given the move's columns, each with its effect, and keeps those in view.
function weigh(to, letters, check, choose) {
  const seen = ADVICE.columns
    .map((column, at) => ({ ...column, ...EFFECTS.get(letters[at].toLowerCase()), silent: /[A-Z]/.test(letters[at]) }))
    .filter(({ device, compiled }) => !check || ((!check.devices.length || check.devices.includes(device)) && check.compiled >= compiled));
  const inView = choose(seen.filter((each) => !check || check.cases.includes(each.case)));
  const has = (status) => inView.some((each) => each.status === status);
  const status = has("failed") ? "failed" : has("ok") && !has("unknown") && to.finished ? "ok" : "unknown";
  const lacking = (check?.cases ?? []).filter((name) => !seen.some((each) => each.case === name));
  const worst = new Map(lacking.map((name) => [name, { ...EFFECTS.get("n"), case: name, silent: false }]));
  for (const each of inView.sort((x, y) => y.rank - x.rank || x.silent - y.silent)) worst.set(each.case, each);
  const effects = new Map([...worst].sort(([a, x], [b, y]) => y.silent - x.silent || (a < b ? -1 : 1)));
  const hidden = check ? seen.filter((each) => each.name === "brings" && !each.is_recognisable).map((each) => each.case) : [];
  return { to, status, effects, hidden: [...new Set(hidden)].sort() };
}

function chooseMove(moves, check) {
  const findings = check?.findings.map((each) => each.advisory) ?? [];
  const count = (move, ...names) => findings.filter((each) => names.includes(move.effects.get(each)?.name)).length;
  const gaps = (move) => casesOf(move, ...ADVICE.gaps).length;
  if (!moves.length) return ["no newer"];
  if (check?.status === 125) return ["unfinished"];
  if (findings.length && !findings.some(Boolean)) return ["unexplained"];
  if (check && !check.cases.length) return ["unreached"];
  const hopeful = moves.filter((each) => !findings.length || count(each, "fixes", ...ADVICE.gaps));
  const harmless = hopeful.filter((each) => !casesOf(each, ...ADVICE.harms).length);
  const clear = harmless.filter((each) => each.status === "ok" && !gaps(each));
  const [best] = clear.sort((x, y) => count(y, "fixes") - count(x, "fixes") || !y.hidden.length - !x.hidden.length);
  if (best) return [best.hidden.length ? "unless" : "move", best];
  if (harmless.length) return ["gaps", harmless.sort((x, y) => gaps(x) - gaps(y))[0]];
  if (!findings.length) return ["harms"];
  return [moves.some((each) => count(each, "fixes")) ? "fix harms" : "no fix"];
}

function advise(on, check, choose) {
  const moves = Object.entries(on.moves).map(([slug, letters]) => weigh(measuredStack(slug), letters, check, choose ?? ((all) => all)));
  const [key, move] = chooseMove(moves, check);
  const [answer, sentence] = ADVICE.sentences[key];
  const facts = { on: on.label, hardware: on.hardware, scope: (check ? ADVICE.scopes.check : "") + (choose ? ADVICE.scopes.filters : "") };
  if (move) {
    const [findings, fixed, gaps] = [check?.findings ?? [], casesOf(move, "fixes"), casesOf(move, ...ADVICE.gaps)];
    const own = `${findings.filter((each) => fixed.includes(each.advisory)).length} of your ${counted(findings.length, "finding")}`;
    Object.assign(facts, { to: move.to.label, fixes: findings.length ? own : fixed.length, hidden: move.hidden.join(" or ") });
    facts.gaps = gaps.length ? counted(gaps.length, "case") : "enough cases";
  }
  return { key, answer, sentence: filled(sentence, facts), to: answer === "move" ? move.to : null, moves };
}

// The measured stack that a check ran on, and that stack's name.
function stackOf({ stack, devices }) {
  const release = (version) => version.replace(/(\.post\d+)?(\+.*)?$/, "");
  const hasGpu = devices.includes("cuda");
  const [torch, cudnn] = [release(stack.torch), hasGpu && stack.cudnn ? release(stack.cudnn) : null];
  const alike = ADVICE.stacks.filter((each) => each.torch === torch && each.cudnn === cudnn && each.has_gpu === hasGpu);
  return [alike.find((each) => hasGpu && each.hardware === stack.gpu) ?? alike[0], `torch ${torch}${cudnn ? ` with cuDNN ${cudnn}` : ""}`];
}

function fixOf({ advisory, fixed_in: release }, moves) {
  if (!advisory) return ADVICE.fixes.unexplained;
  for (const [effect, words] of [["fixes", "whole"], ["fixes_part", "part"]]) {
    const oldest = moves.findLast((each) => each.effects.get(advisory)?.name === effect);
    if (oldest) return filled(ADVICE.fixes[words], { release: oldest.to.label });
  }
  return filled(ADVICE.fixes[release ? "whole" : "none"], { release });
}
