"use strict";

const MARKS_AT_A_TIME = 3000;
const form = document.getElementById("filters");
const table = document.getElementById("matrix");
const frame = document.getElementById("window");
const more = document.getElementById("more");

// Between stacks in one mode; with a single stack, between its modes. Only cells that ran count.
function differs(cells, columns, oneStack) {
  const firsts = new Map();
  return cells.some((cell, place) => {
    if (!ran(cell)) return false;
    const group = oneStack || columns[place].mode;
    if (!firsts.has(group)) firsts.set(group, cell);
    const first = firsts.get(group);
    return (failed(first) || failed(cell)) && between(first, cell) !== "still fails";
  });
}

function header(stacks, columns) {
  const spanning = (members, content, title) => {
    const colspan = columns.filter((column) => members.includes(column.stack)).length;
    return el("th", { scope: "colgroup", colspan, class: "edge", title }, el("div", {}, content));
  };
  const hardware = [...byHardware(stacks)].map(([name, members]) => spanning(members, members[0].card, name));
  const names = stacks.map((stack) => {
    const own = !/^(torch|conda)[- ]\d/.test(stack.name) && stack.name;
    const short = stack.cudnn ? `cuDNN ${stack.cudnn}, ${own || stack.torch}` : own || stack.torch;
    return spanning([stack], el("a", { href: `stacks/${stack.slug}.html`, "aria-label": stack.name }, short), `${stack.name}: ${stack.label}`);
  });
  const modes = columns.map(({ mode, edge }) => el("th", { scope: "col", class: edge ? "mode edge" : "mode" }, el("abbr", { title: mode.name }, mode.short)));
  const corner = el("th", { scope: "col", rowspan: 3, class: "corner" }, "Case");
  return el("thead", {}, el("tr", { class: "hardware" }, corner, hardware), el("tr", {}, names), el("tr", {}, modes));
}

function mark(row, cell, { stack, mode }) {
  if (cell.state === "other-device") return null;
  const { word, sign } = DATA.states[cell.state];
  const label = `${stack.name}, ${mode.name}: ${[word, failed(cell) && cell.outcome, cell.why, cell.timed && "timed"].filter(Boolean).join(": ")}`;
  const shared = { class: `sign ${cell.state}${cell.timed ? " timed" : ""}`, title: label, "aria-label": label };
  return cell.outcome ? el("a", { ...shared, href: cellUrl(row, mode, stack) }, sign) : el("span", { ...shared, role: "img" }, sign);
}

function line({ row, cells }, columns) {
  const marks = cells.map((cell, place) => el("td", columns[place].edge ? { class: "edge" } : {}, mark(row, cell, columns[place])));
  const variant = row.variant !== "reported" && el("span", { class: "quiet" }, ` ${row.variant}`);
  const pieces = row.case.name.split(/(?<=_)/).flatMap((piece) => [piece, el("wbr")]);
  const name = el("a", { href: `cases/${row.case.page}.html#variant-${row.slug}` }, pieces, variant);
  return el("tr", {}, el("th", { scope: "row" }, name), marks);
}

// The rank of each row that a search finds. Plain words may also name a variant or a reason to skip.
function ranking(query) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  const ranks = new Map(searchNames(query).map((name, place) => [name, place]));
  const text = (row) => (row.text ??= [row.case.name, row.variant, ...new Set(row.cells.flat().map((at) => DATA.looks[at].why))].join(" ").toLowerCase());
  return (row) => ranks.get(row.case.name) ?? (words.every((word) => text(row).includes(word)) ? ranks.size : null);
}

function draw(chosen) {
  const [picked, wantedMode, state] = [chosen.getAll("stack"), chosen.get("mode"), chosen.get("state")];
  const modesOf = (stack) => stack.modes.map((at) => DATA.modes[at]).filter((mode) => !wantedMode || mode.slug === wantedMode);
  const stacks = [...byHardware(DATA.stacks).values()].flat().filter((s) => (!picked.length || picked.includes(s.slug)) && modesOf(s).length);
  const columns = stacks.flatMap((stack) => modesOf(stack).map((mode, place) => ({ stack, mode, edge: !place })));
  const rankOf = ranking(chosen.get("q"));
  const hasState = (cell) => (state === "timed" ? cell.timed : state === "failing" ? failed(cell) : state ? cell.state === state : cell.state !== "other-device");
  const rows = DATA.rows
    .map((row) => ({ row, rank: rankOf(row), cells: columns.map(({ stack, mode }) => cellOf(row, mode, stack)) }))
    .filter(({ rank, cells }) => rank !== null && cells.some(hasState))
    .filter(({ cells }) => !chosen.has("diff") || differs(cells, columns, stacks.length === 1))
    .sort((a, b) => a.rank - b.rank || b.cells.some(ran) - a.cells.some(ran)); // What ran nowhere comes last.

  const body = el("tbody");
  const extend = (least = 0) => {
    const next = rows.slice(body.rows.length, Math.max(least, body.rows.length + Math.ceil(MARKS_AT_A_TIME / columns.length)));
    body.append(...next.map((each) => line(each, columns)));
    more.hidden = body.rows.length === rows.length;
    more.textContent = `Show more (${counted(rows.length - body.rows.length, "row")} left)`;
    arrowKeys(table);
  };
  const isFirst = !table.rows.length;
  table.replaceChildren(header(stacks, columns), body);
  table.hidden = !rows.length;
  more.onclick = () => extend();
  extend(isFirst ? remembered().place?.rows : 0);
  form.querySelector("summary").textContent = `Stacks: ${picked.length ? `${picked.length} of` : "all"} ${DATA.stacks.length}`;
  const cells = rows.flatMap((each) => each.cells.filter(hasState));
  const unrun = cells.filter((each) => !each.outcome).length;
  document.getElementById("count").textContent = rows.length
    ? `${counted(cells.length - unrun, "result")}${unrun ? ` and ${counted(unrun, "cell")} not run,` : ""} in ${rows.length.toLocaleString("en")} of ${counted(DATA.rows.length, "row")}`
    : "No row matches these filters.";
}

// The table scrolls in a frame of its own, which a browser does not put back after Back.
function keepPlace() {
  const place = remembered().place;
  if (place) {
    frame.scrollTo(place.left, place.top);
    table.rows[place.row]?.cells[place.column]?.querySelector("a")?.focus({ preventScroll: true });
  }
  table.addEventListener("click", ({ target }) => {
    const cell = target.closest("a")?.closest("td, th");
    const [rows, top, left] = [table.tBodies[0].rows.length, frame.scrollTop, frame.scrollLeft];
    if (cell) remember({ place: { rows, top, left, row: cell.parentNode.rowIndex, column: cell.cellIndex } });
  });
}

for (const { name, slug } of DATA.modes) form.elements.mode.add(new Option(name, slug));
for (const stack of DATA.stacks) {
  const box = el("input", { type: "checkbox", name: "stack", value: stack.slug });
  form.querySelector(".choices").append(el("label", { class: "check" }, box, `${stack.name} on ${stack.hardware}`));
}
document.getElementById("mode-key").textContent = `Modes: ${DATA.modes.map(({ short, name }) => `${short} is ${name}`).join(", ")}. The arrow keys move among the cells.`;
document.getElementById("unfold").onclick = ({ target }) => (target.ariaExpanded = String(target.ariaExpanded !== "true"));
new IntersectionObserver(([seen]) => seen.isIntersecting && more.click(), { root: frame, rootMargin: "400px" }).observe(more);
bindToUrl(form, draw);
keepPlace();
