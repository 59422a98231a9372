// "Which release should I move to?" A fault is a case, in however many cells it shows.
"use strict";

const releaseForm = document.getElementById("release-form");
const MOST_CHECK_BYTES = 32 * 2 ** 20;
const NOTHING_REACHED = "-";
const isUnsure = (pair) => Object.values(DATA.doubts).flat().includes(pair.transition);
const isLost = (pair) => DATA.harms["no longer checked"].includes(pair.transition);
// Each has a title, which cells belong to it, and the side that shows the fault.
const EFFECTS = {
  brings: ["Brings", (pair) => pair.addsFault, "after"],
  mayBring: ["May bring: fails there, and yours has no result that compares", (pair) => isUnsure(pair) && failed(pair.after), "after"],
  changes: ["Fails in another way", (pair) => pair.transition === "changed" && !pair.addsFault, "after"],
  fixes: ["Fixes", (pair) => pair.transition === "fixed", "before"],
  unmeasured: ["Not checked there", isLost, "before"],
  keeps: ["Still there", (pair) => pair.transition === "still fails", "after"],
};

// One cell speaks for each case: a silent one if there is any. Silent faults come first.
function faultsAmong(pairs, [, belongs, side]) {
  const faults = new Map();
  for (const pair of pairs.filter(belongs)) {
    const silent = pair[side].outcome === "wrong";
    const known = faults.get(pair.row.case);
    if (!known || (silent && !known.silent)) faults.set(pair.row.case, { pair, silent, side });
  }
  return [...faults.values()].sort((x, y) => y.silent - x.silent);
}

function weigh(from, to, isWanted) {
  const pairs = pairsOf(from, to, isWanted);
  const effects = Object.entries(EFFECTS).map(([name, effect]) => [name, faultsAmong(pairs, effect)]);
  const failing = new Set(pairs.filter((pair) => failed(pair.after)).map((pair) => pair.row.case));
  return { from, to, failing, move: judgeMove(pairs, to), ...Object.fromEntries(effects) };
}

function extent(faults, noun) {
  const silent = faults.filter((each) => each.silent).length;
  return (noun ? counted(faults.length, noun) : String(faults.length)) + (silent ? ` (${silent} silent)` : "");
}

function faultLine({ pair, silent, side }, weighed) {
  const { row, mode } = pair;
  const tags = [
    silent && el("span", { class: "tag silent" }, "silent"),
    mode.code === "compiled" && el("span", { class: "tag" }, "compiled"),
    pair.transition === "fixed" && weighed.failing.has(row.case) && el("span", { class: "tag" }, "in part"),
    pair.addsFault && pair.before.outcome === "skip" && el("span", { class: "tag" }, "cannot run on yours"),
    pair.transition !== "still fails" && isEdited(pair) && el("span", { class: "tag stale" }, "case edited"),
  ];
  const link = el("a", { class: "name", href: cellUrl(row, mode, side === "after" ? weighed.to : weighed.from) }, row.case.name);
  return el("li", {}, link, tags, el("div", { class: "quiet" }, row.case.trigger || pair[side].why));
}

function particulars(weighed) {
  const { from, to, move } = weighed;
  const lists = Object.entries(EFFECTS).filter(([name]) => weighed[name].length).map(([name, [title]]) => {
    const list = () => el("ul", { class: "faults" }, weighed[name].map((each) => faultLine(each, weighed)));
    const heading = [el("b", {}, title), " ", el("span", { class: "quiet" }, extent(weighed[name], name === "unmeasured" ? "case" : "fault"))];
    return lazyDetails(`${to.slug} ${name}`, { "data-effect": name }, heading, list, !["unmeasured", "keeps"].includes(name));
  });
  const link = el("a", { href: `compare.html?a=${from.slug}&b=${to.slug}` }, "Every cell, unfiltered");
  return el("div", { class: "particulars" }, el("p", {}, el("span", { class: "conclusion" }, move.conclusion), " ", link), lists);
}

function moveLine(weighed, isChosen) {
  const { to, move, brings, mayBring, fixes } = weighed;
  const summary = [
    el("b", {}, stackLabel(to)),
    el("span", { class: brings.length ? "brings" : "" }, `brings ${extent(brings)}`, mayBring.length > 0 && el("span", { class: "quiet" }, ` may bring ${mayBring.length}${brings.length ? " more" : ""}`)),
    el("span", { class: fixes.length ? "fixes" : "" }, `fixes ${extent(fixes)}`),
    el("span", {}, verdictTag(move), !brings.length && el("span", { class: "quiet" }, move.reasons.join(", "))),
  ];
  return lazyDetails(to.slug, { class: isChosen ? "move chosen" : "move", "data-stack": to.slug }, summary, () => particulars(weighed));
}

// The answer's look, its headline, its explanation, and the move that it names.
function advise(from, moves) {
  if (!moves.length) return ["unknown", "Nothing newer has been measured.", `${from.release} is the newest on ${from.hardware}.`];
  const measured = moves.filter((each) => each.move.compared);
  if (!measured.length) return ["unknown", "Nothing can be said.", "No cell that passes these filters ran on both yours and a newer release."];
  const name = (each) => stackLabel(each.to);
  const gain = (each) => `fixes ${each.fixes.length ? extent(each.fixes, "fault") : "none"}`;
  const caveat = ({ mayBring, move }) => (mayBring.length ? `it may bring ${extent(mayBring, "fault")}` : `of its cells: ${move.reasons.join(", ")}`);
  const [newest] = measured;
  const safe = measured.find((each) => each.move.status === "ok");
  const clean = measured.find((each) => !each.brings.length);
  const ofNewest = newest === clean ? "" : ` The newest, ${name(newest)}, brings ${extent(newest.brings, "fault")} and ${gain(newest)}.`;
  if (!clean) return ["failed", "Every newer release adds a fault.", `${ofNewest.trim()} Filter to see which of them concern you.`, newest];
  if (safe === clean) return ["ok", `Move to ${name(safe)}.`, `It is the newest that adds no fault, and it ${gain(safe)}.${ofNewest}`, safe];
  const ofClean = `${gain(clean)}, but the move is ${clean.move.verdict} (${caveat(clean)}).${ofNewest}`;
  if (safe) {
    return ["ok", `${name(safe)} is the newest safe move.`, `It ${gain(safe)}. ${name(clean)} is the newest that was seen to add no fault. It ${ofClean}`, safe];
  }
  return ["unknown", `${name(clean)} is the newest that was seen to add no fault.`, `It ${ofClean}`, clean];
}

function drawReach(only) {
  const reach = document.getElementById("reach");
  if (!only) return reach.replaceChildren("Load the output of ", el("code", {}, "torchrepro check --json"), ". It stays in your browser.");
  const measured = new Set(DATA.rows.map((row) => row.case.name));
  const lacking = [...only].filter((name) => !measured.has(name));
  const clear = el("button", { type: "button" }, "Show all");
  clear.onclick = () => narrowTo("");
  const gap = lacking.length ? ` This site has no results for ${lacking.join(", ")}.` : "";
  reach.replaceChildren(`Showing only the ${counted(only.size, "case")} that your program reaches.${gap} `, clear);
}

function drawReleases(chosen) {
  const from = stackCalled(chosen.get("on"));
  const only = chosen.get("only") ? new Set(chosen.get("only").split(",").filter((name) => name !== NOTHING_REACHED)) : null;
  const isWanted = (row, { device, code }) => {
    return (!only || only.has(row.case.name)) && passesFilters(chosen, { device, code, family: row.case.family, dtypes: row.dtypes });
  };
  const moves = (from?.newer ?? []).map((at) => weigh(from, DATA.stacks[at], isWanted));
  const [look, headline, why, named] = !from
    ? ["unknown", "Choose the stack that you are on.", ""]
    : only?.size === 0
      ? ["unknown", "Your program reaches no known fault.", "So these results say nothing of it. To try a move, run check with both stacks."]
      : advise(from, moves);
  const answer = el("div", { class: `answer ${look}` }, el("strong", {}, headline), " ", why);
  document.getElementById("answer").replaceChildren(answer);
  document.getElementById("moves").replaceChildren(...moves.map((each) => moveLine(each, each === named)));
  drawReach(only);
}

function narrowTo(names) {
  releaseForm.elements.only.value = names;
  releaseForm.dispatchEvent(new Event("input"));
}

// The cases that a report of `check` names, and a warning of what the filter cannot show.
function readCheck(text) {
  let report;
  try {
    report = JSON.parse(text);
  } catch {
    throw new Error("it is not JSON");
  }
  if (!Array.isArray(report?.findings) || !Array.isArray(report.reached)) throw new Error("it lacks the lists “findings” and “reached”");
  if (report.coverage?.calls === 0) throw new Error("that check saw no calls");
  const advised = report.findings.map((each) => each?.advisory).filter(Boolean);
  const names = [...advised, ...report.reached];
  if (names.some((name) => typeof name !== "string")) throw new Error("a case's name in it is not text");
  const unknown = report.findings.length - advised.length;
  return [[...new Set(names)].sort(), unknown && `Your check also has ${counted(unknown, "finding")} that no known fault explains. Nothing here tells which release has or fixes those.`];
}

document.getElementById("check-file").addEventListener("change", ({ target }) => {
  const [file] = target.files;
  if (!file) return;
  const warn = (words) => document.getElementById("reach").append(el("p", { class: "warning" }, words));
  const refuse = (cause) => {
    drawReleases(new FormData(releaseForm));
    warn(`${file.name} was not loaded: ${cause}. Give it the output of torchrepro check --json.`);
  };
  if (file.size > MOST_CHECK_BYTES) return refuse("it is over 32 MiB");
  const reader = new FileReader(); // Unlike file.text(), it follows a byte-order mark.
  reader.onerror = () => refuse("it cannot be read");
  reader.onload = () => {
    target.value = ""; // So that the same file can be chosen again.
    try {
      const [names, warning] = readCheck(reader.result);
      narrowTo(names.join(",") || NOTHING_REACHED);
      if (warning) warn(warning);
    } catch (error) {
      refuse(error.message);
    }
  };
  reader.readAsText(file);
});

// Until the reader chooses: a release a little behind the newest, on the hardware that has the most.
const mostReleases = [...byHardware(DATA.stacks).values()].sort((x, y) => y.length - x.length)[0] ?? [];
offerStacks(releaseForm.elements.on, mostReleases.slice(0, 6).at(-1));
bindToUrl(releaseForm, drawReleases);
