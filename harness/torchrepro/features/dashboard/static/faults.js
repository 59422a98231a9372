"use strict";

const picture = document.getElementById("picture");

function draw(chosen) {
  const found = chosen.get("q").trim() && new Set(searchNames(chosen.get("q")));
  const [shown, silent] = [new Set(), new Set()];
  for (const body of picture.tBodies) {
    const [, ...rows] = body.rows;
    for (const row of rows) {
      const [name, isSilent] = [row.cells[0].textContent, row.matches(".silent")];
      const facts = { ...body.dataset, family: row.dataset.family, spared: row.dataset.spared.split(" ") };
      row.hidden = !passesFilters(chosen, facts) || (found && !found.has(name)) || (chosen.has("silent") && !isSilent);
      if (!row.hidden) (isSilent ? [shown, silent] : [shown]).forEach((each) => each.add(name));
    }
    body.hidden = rows.every((row) => row.hidden);
  }
  picture.hidden = !shown.size;
  document.getElementById("count").textContent = shown.size
    ? `${counted(shown.size, "fault")} (${silent.size} silent). Those that last longest come first.`
    : "No fault matches.";
}

bindToUrl(document.getElementById("filters"), draw);
