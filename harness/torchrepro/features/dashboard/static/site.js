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

function notice(words) {
  document.getElementById("notices").append(el("p", { class: "warning" }, words));
}

// What a page needs to put the reader back in place after Back. It is kept with the history's entry.
const remembered = () => history.state ?? {};
const remember = (facts) => history.replaceState({ ...remembered(), ...facts }, "");

// A value that the site lacks is named. A field that must have one is left empty, never swapped.
function fillFromUrl(form) {
  const given = new URLSearchParams(location.search);
  const fields = [...form.elements].filter((field) => field.name);
  for (const [name, value] of given) {
    const named = fields.filter((field) => field.name === name);
    if (!named.length || !value) continue;
    const [field] = named;
    const choices = field.type === "checkbox" ? named : field.options;
    const choice = choices && [...choices].find((each) => each.value === value);
    if (choices && !choice) {
      const what = field.required || name === "stack" ? "stack" : name;
      notice(`This site has no ${what} called “${value.slice(0, 100)}”. ${field.required ? "Choose one." : "That filter is left out."}`);
      if (field.required) field.selectedIndex = -1;
    } else if (field.type === "checkbox") choice.checked = true;
    else field.value = value;
  }
}

// Keeps a form's fields in the URL, so that any view can be linked to. Other forms' fields stay.
function bindToUrl(form, draw) {
  const MOST_SEARCHED = 2000; // Servers refuse long addresses.
  const MOST_KEPT = 200_000;
  const update = () => {
    const [query, chosen] = [new URLSearchParams(location.search), new FormData(form)];
    for (const field of form.elements) query.delete(field.name);
    for (const [name, value] of chosen) if (value) query.append(name, name === "q" ? value.slice(-MOST_SEARCHED) : value);
    if (chosen.has("q")) remember({ q: chosen.get("q").slice(-MOST_KEPT) });
    history.replaceState(history.state, "", (String(query) ? `?${query}` : location.pathname) + location.hash);
    document.getElementById("notices").replaceChildren();
    draw(chosen);
  };
  fillFromUrl(form);
  const { q } = form.elements; // The address has only the end of a long log.
  if (q?.value && remembered().q?.length > MOST_SEARCHED) q.value = remembered().q;
  form.autocomplete = "off";
  form.addEventListener("submit", (event) => event.preventDefault());
  form.addEventListener("input", update);
  draw(new FormData(form));
}

// A dtype hides only the faults that were looked for in it, and not seen.
function passesFilters(chosen, { device, code, family, spared }) {
  const same = Object.entries({ device, code, family }).every(([name, value]) => !chosen.get(name) || chosen.get(name) === value);
  return same && !(chosen.get("dtype") && spared.includes(chosen.get("dtype")));
}

// A <details> that is filled when it is first opened, and that is open again after Back.
function lazyDetails(key, attributes, summary, content, open = false) {
  const details = el("details", attributes, el("summary", {}, summary));
  const fill = () => details.open && details.children.length < 2 && details.append(content());
  details.open = remembered()[key] ?? open;
  details.addEventListener("toggle", () => {
    fill();
    if (details.open !== (remembered()[key] ?? open)) remember({ [key]: details.open });
  });
  fill();
  return details;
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

for (const details of document.querySelectorAll("details[id]")) {
  details.open = remembered()[details.id] ?? details.open;
  details.firstElementChild.addEventListener("click", () => remember({ [details.id]: !details.open }));
}

// A site that is being served knows its own address, though it was built without --url.
if (document.getElementById("no-url") && location.protocol.startsWith("http")) {
  const base = new URL("..", location.href).href;
  for (const code of document.querySelectorAll(".badge code")) code.textContent = code.textContent.replaceAll("SITE_URL/", () => base);
  document.getElementById("no-url").replaceChildren("These use the address that you opened. If others reach the site by another, build it with ", el("code", {}, "--url"), ".");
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
