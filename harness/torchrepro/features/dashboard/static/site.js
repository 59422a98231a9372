// What every page shares. Users' text enters the page only through text nodes and attributes.
"use strict";

function el(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
}

function counted(number, noun) {
  return `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
}

function seconds(value) {
  const [unit, scale] = value >= 1 || !value ? ["s", 1] : value >= 1e-3 ? ["ms", 1e-3] : ["µs", 1e-6];
  return `${Number((value / scale).toPrecision(3))} ${unit}`;
}

function cellOf(row, stack, mode) {
  return row.cells[DATA.stacks.indexOf(stack)][stack.modes.indexOf(mode)] ?? null;
}

function cellUrl(row, stack, mode) {
  return `cases/${row.page}.html#${stack.slug}.${row.slug}.${mode}`;
}

const ran = (cell) => Boolean(cell) && cell.outcome !== "skip" && cell.outcome !== "inconclusive";
const failed = (cell) => ran(cell) && cell.outcome !== "pass";

// Keeps a form's fields in the URL, so that any view can be linked to.
function bindToUrl(form, draw) {
  const given = new URLSearchParams(location.search);
  for (const field of form.elements) {
    if (!given.has(field.name)) continue;
    const value = given.get(field.name);
    if (field.type === "checkbox") field.checked = given.getAll(field.name).includes(field.value);
    else if (!field.options || [...field.options].some((o) => o.value === value)) field.value = value;
  }
  form.addEventListener("submit", (event) => event.preventDefault());
  form.addEventListener("input", () => {
    const query = new URLSearchParams([...new FormData(form)].filter(([, value]) => value));
    history.replaceState(null, "", String(query) ? `?${query}` : location.pathname);
    draw(new FormData(form));
  });
  draw(new FormData(form));
}

// A table of links is one stop for Tab, and the arrow keys move within it.
function arrowKeys(table) {
  const moves = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] };
  table.querySelectorAll("tbody a").forEach((link, place) => (link.tabIndex = place ? -1 : 0));
  table.onkeydown = (event) => {
    const from = event.target.closest("tbody td, tbody th");
    if (!from || !moves[event.key] || event.altKey || event.ctrlKey || event.metaKey) return;
    const [down, across] = moves[event.key];
    let [row, column, cell] = [from.parentNode.rowIndex, from.cellIndex, null];
    do cell = table.rows[(row += down)]?.cells[(column += across)];
    while (cell && !cell.querySelector("a"));
    if (!cell?.closest("tbody")) return;
    event.preventDefault();
    event.target.tabIndex = -1;
    Object.assign(cell.querySelector("a"), { tabIndex: 0 }).focus();
  };
}

// Ages are worked out by the reader's clock: a site whose nightly has died must not look fresh.
for (const time of document.querySelectorAll("time.age")) {
  const hours = (Date.now() - Date.parse(time.dateTime)) / 3.6e6;
  if (!(hours > -0.1)) continue;
  time.title = time.textContent;
  const [number, unit] = hours < 1 ? [hours * 60, "minute"] : hours < 48 ? [hours, "hour"] : [hours / 24, "day"];
  time.textContent = `${counted(Math.max(Math.floor(number), 0), unit)} ago`;
  if (time.matches(".may-go-stale") && hours > 24 * document.documentElement.dataset.staleDays) {
    time.after(" ", el("span", { class: "tag stale" }, "stale"));
  }
}

document.addEventListener("click", async ({ target }) => {
  if (!target.matches("button.copy")) return;
  const code = target.parentNode.querySelector("code");
  getSelection().selectAllChildren(code);
  try {
    await navigator.clipboard.writeText(code.textContent);
    target.textContent = "Copied";
  } catch {
    target.textContent = "Selected"; // A page served over plain HTTP has no clipboard.
  }
  setTimeout(() => (target.textContent = "Copy"), 1500);
});
