// "Which release should I move to?" A fault is a case, in however many cells it shows.
"use strict";

const releaseForm = document.getElementById("release-form");
const MOST_CHECK_BYTES = 32 * 2 ** 20;
const NOTHING_REACHED = "-";
const LOOKS = { move: "ok", harms: "failed", "fix harms": "failed", "no fix": "failed" };
const FOLDED = ["lost", "unmeasured", "keeps"];
const caseCalled = new Map(DATA.cases.map((each) => [each.name, each]));
const silentTag = () => el("span", { class: "tag silent" }, "silent");

// A compiled program runs eager kernels too, and a GPU's runs the CPU's. So a fault stays in view
// unless its case was measured under the filter. Such faults alone show nothing of a move, though.
function filterBy(chosen) {
  if (!["device", "code", "family", "dtype"].some((name) => chosen.get(name))) return null;
  const passes = ({ case: name, device, compiled }, as = {}) => {
    return passesFilters(chosen, { ...caseCalled.get(name), device, code: compiled ? "compiled" : "eager", ...as });
  };
  return (columns) => {
    const own = columns.filter((each) => passes(each));
    const measured = new Set(own.filter((each) => each.status).map((each) => each.case));
    const mayBe = (each) => [{ device: "cuda" }, { code: "compiled" }, { device: "cuda", code: "compiled" }].some((as) => passes(each, as));
    return measured.size ? columns.filter((each) => passes(each) || (!measured.has(each.case) && mayBe(each))) : own;
  };
}

function extent(faults) {
  const silent = faults.filter((each) => each.silent).length;
  return faults.length + (silent ? ` (${silent} silent)` : "");
}

// It leads to a cell that shows the fault: on the new stack, or else on the reader's.
function faultLine(fault, from, to) {
  const known = caseCalled.get(fault.case);
  if (!known) return el("li", {}, fault.case);
  const modes = DATA.modes.filter((mode) => mode.device === fault.device && (mode.code === "compiled") === fault.compiled);
  const places = [to, from].flatMap((stack) => DATA.rows.filter((row) => row.case === known).flatMap((row) => modes.map((mode) => [row, mode, stack])));
  const failing = places.filter((each) => failed(cellOf(...each)));
  const place = failing.find((each) => fault.silent && cellOf(...each).outcome === "wrong") ?? failing[0];
  const edited = place && fault.name !== "keeps" && isEdited({ before: cellOf(place[0], place[1], from), after: cellOf(place[0], place[1], to) });
  return el(
    "li", {}, el("a", { class: "name", href: place ? cellUrl(...place) : `cases/${known.page}.html` }, known.name),
    fault.silent && silentTag(), fault.compiled && el("span", { class: "tag" }, "compiled"), edited && el("span", { class: "tag stale" }, "case edited"),
    el("div", { class: "quiet" }, known.trigger || (place && cellOf(...place).why)),
  );
}

function moveLine(move, on, isChosen) {
  const [from, to] = [stackCalled(on.slug), stackCalled(move.to.slug)];
  const having = (...names) => [...move.effects.values()].filter((each) => names.includes(each.name));
  const aside = (faults, words) => faults.length > 0 && el("span", { class: "quiet" }, `${faults.length} ${words}`);
  const summary = [
    el("b", {}, to.label),
    el("span", { class: having("brings").length ? "brings" : "" }, `brings ${extent(having("brings"))}`, aside(having("changes"), "changed"), aside(move.hidden, "more that check cannot recognise")),
    el("span", { class: having("fixes").length ? "fixes" : "" }, `fixes ${extent(having("fixes"))}`),
    el("span", {}, verdictTag(move), aside(having(...ADVICE.gaps), "not compared")),
  ];
  const list = ({ name, title }) => {
    const faults = () => el("ul", { class: "faults" }, having(name).map((each) => faultLine(each, from, to)));
    const heading = [el("b", {}, title), " ", el("span", { class: "quiet" }, extent(having(name)))];
    return lazyDetails(`${to.slug} ${name}`, { "data-effect": name }, heading, faults, !FOLDED.includes(name));
  };
  const particulars = () => el(
    "div", { class: "particulars" },
    ADVICE.effects.filter((each) => each.title && having(each.name).length).map(list),
    move.hidden.length > 0 && el("p", {}, `It also brings ${move.hidden.join(", ")}, which check cannot recognise in a program.`),
    el("p", {}, el("a", { href: `compare.html?a=${from.slug}&b=${to.slug}` }, "Every cell, unfiltered")),
  );
  return lazyDetails(to.slug, { class: isChosen ? "move chosen" : "move", "data-stack": to.slug }, summary, particulars);
}

function findingLine(finding, moves) {
  const known = caseCalled.get(finding.advisory);
  const workaround = finding.workarounds.join("; ") || known?.workaround;
  const name = el(known ? "a" : "span", { class: "name", ...(known && { href: `cases/${known.page}.html` }) }, finding.advisory ?? finding.operator);
  const where = el("span", { class: "quiet" }, [finding.advisory && finding.operator, finding.line].filter(Boolean).join(", "));
  return el("li", { class: "change" }, el("p", {}, name, " ", where, ": ", el("b", {}, fixOf(finding, moves))), workaround && el("p", {}, `Way round: ${workaround}`));
}

function drawReach(check) {
  const reach = document.getElementById("reach");
  if (!check) return reach.replaceChildren("The output of ", el("code", {}, "torchrepro check --json"), ". It stays in your browser.");
  const clear = el("button", { type: "button" }, "Show all");
  clear.onclick = () => load(null);
  reach.replaceChildren(`Showing only the ${counted(check.cases.length, "case")} that your program reaches. `, clear);
}

// The address holds the cases that a program reaches. The rest of its check stays with this tab.
function drawReleases(chosen) {
  const cases = chosen.get("only")?.split(",").filter((name) => name && name !== NOTHING_REACHED);
  const check = chosen.get("only") ? { findings: [], devices: [], compiled: true, ...remembered().check, cases } : null;
  const [own, name] = check?.stack ? stackOf(check) : [];
  const on = measuredStack(chosen.get("on"));
  const lacking = name && !own ? filled(ADVICE.sentences["no stack"][1], { on: name }) : "Choose the stack that you are on.";
  const { key, sentence, to, moves } = on ? advise(on, check, filterBy(chosen)) : { sentence: lacking, moves: [] };
  const [headline, ...why] = sentence.split(/(?<=:) /);
  const answer = el("div", { class: `answer ${LOOKS[key] ?? "unknown"}` }, el("strong", {}, headline), " ", why.join(" "));
  const basis = on && el("p", { class: "quiet" }, `From ${on.label}, as measured on ${on.hardware}. `, name && own !== on && `Your check ran on ${name}.`);
  document.getElementById("answer").replaceChildren(...[answer, basis].filter(Boolean));
  document.getElementById("findings").replaceChildren(...(check?.findings ?? []).map((each) => findingLine(each, moves)));
  document.getElementById("moves").replaceChildren(...moves.map((each) => moveLine(each, on, each.to === to)));
  drawReach(check);
}

function load(check) {
  remember({ check });
  if (check) releaseForm.elements.on.value = stackOf(check)[0]?.slug ?? "";
  releaseForm.elements.only.value = check ? check.cases.join(",") || NOTHING_REACHED : "";
  releaseForm.dispatchEvent(new Event("input"));
}

function readCheck(text) {
  let report;
  try {
    report = JSON.parse(text);
  } catch {
    throw new Error("it is not JSON");
  }
  if (!Array.isArray(report?.findings) || !Array.isArray(report.reached)) throw new Error("it lacks the lists “findings” and “reached”");
  if (typeof report.stack?.torch !== "string") throw new Error("it names no torch");
  const [word, list] = [(value) => (value ? String(value) : null), (value) => (Array.isArray(value) ? value : [])];
  const read = (each) => {
    const [operator, line, advisory, fixed_in] = ["operator", "line", "advisory", "fixed_in"].map((key) => word(each?.[key]));
    return { operator, line, advisory, fixed_in, workarounds: list(each?.workarounds).map(String) };
  };
  const findings = report.findings.map(read);
  const named = [...findings, ...list(report.accepted).map(read)].map((each) => each.advisory).filter(Boolean);
  return {
    stack: { torch: report.stack.torch, cudnn: word(report.stack.cudnn), gpu: report.stack.gpu },
    devices: list(report.devices), compiled: report.compiled !== false, status: report.status,
    findings, cases: [...new Set([...named, ...report.reached.map(String)])].sort(),
  };
}

document.getElementById("check-file").addEventListener("change", ({ target }) => {
  const [file] = target.files;
  if (!file) return;
  const refuse = (cause) => {
    drawReleases(new FormData(releaseForm));
    const warning = `${file.name} was not loaded: ${cause}. Give it the output of torchrepro check --json.`;
    document.getElementById("reach").append(el("p", { class: "warning" }, warning));
  };
  if (file.size > MOST_CHECK_BYTES) return refuse("it is over 32 MiB");
  const reader = new FileReader(); // Unlike file.text(), it follows a byte-order mark.
  reader.onerror = () => refuse("it cannot be read");
  reader.onload = () => {
    target.value = ""; // So that the same file can be chosen again.
    try {
      load(readCheck(reader.result));
    } catch (error) {
      refuse(error.message);
    }
  };
  reader.readAsText(file);
});

// Until the reader chooses: a release a little behind the newest, on the hardware that has the most.
const mostReleases = [...byHardware(DATA.stacks).values()].sort((x, y) => y.length - x.length)[0] ?? [];
offerStacks(releaseForm.elements.on, mostReleases.slice(0, 6).at(-1));
if (new URLSearchParams(location.search).has("only") && remembered().check) releaseForm.elements.on.selectedIndex = -1;
bindToUrl(releaseForm, drawReleases);
