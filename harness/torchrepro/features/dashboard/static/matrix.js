"use strict";

const MARKS_AT_A_TIME = 3000;
const form = document.getElementById("filters");
const table = document.getElementById("matrix");
const more = document.getElementById("more");

function searchText(row) {
  const reasons = new Set(row.cells.flat().map((cell) => cell?.why));
  return (row.text ??= [row.case, row.variant, row.about, ...reasons].join(" ").toLowerCase());
}

// Between stacks in one mode; with a single stack, between its modes. Only cells that ran count.
function differs(cells, columns, oneStack) {
  const seen = new Map();
  return cells.some((cell, place) => {
    if (!ran(cell)) return false;
    const [group, result] = [oneStack || columns[place].mode, `${cell.outcome} ${cell.why}`];
    if (!seen.has(group)) seen.set(group, result);
    return seen.get(group) !== result;
  });
}

function header(stacks, columns) {
  const names = stacks.map((stack) => {
    const span = columns.filter((column) => column.stack === stack).length;
    const link = el("a", { href: `stacks/${stack.slug}.html` }, stack.name);
    const hardware = el("span", { class: "quiet" }, stack.hardware);
    return el("th", { scope: "colgroup", colspan: span, class: "edge" }, link, hardware);
  });
  const modes = columns.map(({ mode, edge }) => {
    const name = el("span", { title: DATA.modes[mode] }, DATA.modes[mode].replace("cuda-cudnn", "cudnn"));
    return el("th", { scope: "col", class: edge ? "mode edge" : "mode" }, name);
  });
  const corner = el("th", { scope: "col", rowspan: 2, class: "corner" }, "Case");
  return el("thead", {}, el("tr", {}, corner, names), el("tr", {}, modes));
}

function line({ row, cells }, columns) {
  const marks = cells.map((cell, place) => {
    const { stack, mode, edge } = columns[place];
    const state = cell?.state ?? "not-run";
    const { word, sign } = DATA.states[state];
    const said = [word, failed(cell) && cell.outcome, cell?.why].filter(Boolean).join(": ");
    const label = `${stack.name}, ${DATA.modes[mode]}: ${said}`;
    const shared = { class: `sign ${state}`, title: label, "aria-label": label };
    const mark = cell
      ? el("a", { ...shared, href: cellUrl(row, stack, mode) }, sign)
      : el("span", { ...shared, role: "img" }, sign);
    return el("td", edge ? { class: "edge" } : {}, mark);
  });
  const variant = row.variant !== "reported" && el("span", { class: "quiet" }, ` ${row.variant}`);
  const pieces = row.case.split(/(?<=_)/).flatMap((piece) => [piece, el("wbr")]);
  const name = el("a", { href: `cases/${row.page}.html` }, pieces, variant);
  return el("tr", {}, el("th", { scope: "row" }, name), marks);
}

function draw(chosen) {
  const [picked, wantedMode, state] = [chosen.getAll("stack"), chosen.get("mode"), chosen.get("state")];
  const modesOf = (stack) => stack.modes.filter((mode) => !wantedMode || mode === wantedMode);
  const stacks = DATA.stacks.filter((s) => (!picked.length || picked.includes(s.slug)) && modesOf(s).length);
  const columns = stacks.flatMap((stack) => modesOf(stack).map((mode, place) => ({ stack, mode, edge: !place })));
  const words = chosen.get("q").toLowerCase().split(/\s+/).filter(Boolean);
  const hasState = (cell) => (state === "failing" ? failed(cell) : (cell?.state ?? "not-run") === state);
  const rows = DATA.rows
    .filter((row) => words.every((word) => searchText(row).includes(word)))
    .map((row) => ({ row, cells: columns.map(({ stack, mode }) => cellOf(row, stack, mode)) }))
    .filter(({ cells }) => columns.length && (!state || cells.some(hasState)))
    .filter(({ cells }) => !chosen.has("diff") || differs(cells, columns, stacks.length === 1))
    .sort((a, b) => b.cells.some(ran) - a.cells.some(ran)); // What ran nowhere comes last.

  const body = el("tbody");
  const extend = () => {
    const next = rows.slice(body.rows.length, body.rows.length + Math.ceil(MARKS_AT_A_TIME / columns.length));
    body.append(...next.map((each) => line(each, columns)));
    more.hidden = body.rows.length === rows.length;
    more.textContent = `Show more (${counted(rows.length - body.rows.length, "row")} left)`;
    arrowKeys(table);
  };
  table.replaceChildren(header(stacks, columns), body);
  table.hidden = !rows.length;
  more.onclick = extend;
  extend();
  form.querySelector("summary").textContent = `Stacks: ${picked.length ? `${picked.length} of` : "all"} ${DATA.stacks.length}`;
  document.getElementById("count").textContent = rows.length
    ? `${rows.length.toLocaleString("en")} of ${counted(DATA.rows.length, "row")}.`
    : "No row matches these filters.";
}

for (const [slug, name] of Object.entries(DATA.modes)) form.elements.mode.add(new Option(name, slug));
for (const stack of DATA.stacks) {
  const box = el("input", { type: "checkbox", name: "stack", value: stack.slug });
  form.querySelector(".choices").append(el("label", { class: "check" }, box, `${stack.name} on ${stack.hardware}`));
}
document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target === form.elements.q) return;
  event.preventDefault();
  form.elements.q.focus();
});
bindToUrl(form, draw);
