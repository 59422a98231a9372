"use strict";

const picture = document.getElementById("picture");
const form = document.getElementById("filters");
const releases = [...form.elements.release.options].slice(1).map((each) => each.value);

// A release is chosen from the list, or typed among the words. 2.9 stands for each 2.9.x.
function askedAbout(chosen) {
  const typed = chosen.get("q").match(/^(?:(?:py)?torch\s*)?v?(\d+\.\d+(?:\.\d+)?)(?:\+\S*)?(?:\s|$)|\s(\d\.\d+(?:\.\d+)?)$/i);
  const version = chosen.get("release") || typed?.[1] || typed?.[2];
  const places = releases.flatMap((each, at) => (`${each}.`.startsWith(`${version}.`) ? [at] : []));
  const isAlone = typed?.[0].length === chosen.get("q").length;
  return { version, places, words: (typed && (places.length || isAlone) ? chosen.get("q").replace(typed[0], "") : chosen.get("q")).trim(), isAlone };
}

function draw(chosen) {
  const { version, places, words, isAlone } = askedAbout(chosen);
  const found = words && new Set(searchNames(words));
  const [shown, silent, measured] = [new Set(), new Set(), new Set()];
  for (const body of picture.tBodies) {
    const [, ...rows] = body.rows;
    for (const row of rows) {
      const name = row.cells[0].textContent;
      const cells = places.length ? places.map((at) => row.cells[at + 1]) : [...row.cells];
      const has = (look) => cells.some((cell) => cell.matches(look));
      const facts = { ...body.dataset, family: row.dataset.family, spared: row.dataset.spared.split(" ") };
      const isThere = places.length ? has(".present, .likely_present") : !isAlone;
      row.hidden = !isThere || !passesFilters(chosen, facts) || (found && !found.has(name)) || (chosen.has("silent") && !has(".silent"));
      if (!row.hidden) [shown, has(".silent") && silent, has(".present") && measured].forEach((each) => each && each.add(name));
    }
    body.hidden = rows.every((row) => row.hidden);
  }
  picture.hidden = !shown.size;
  const total = `${counted(shown.size, "fault")} (${silent.size} silent)`;
  const there = ` on ${places.map((at) => releases[at]).join(" or ")}: ${measured.size} seen there, and ${shown.size - measured.size} likely.`;
  const none = isAlone && !places.length ? `No run here has ${version}.` : "No fault matches.";
  document.getElementById("count").textContent = shown.size ? total + (places.length ? there : ". Those that last longest come first.") : none;
}

bindToUrl(form, draw);
