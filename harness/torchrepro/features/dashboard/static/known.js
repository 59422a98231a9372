// "Is my error known?"
"use strict";

const FIRST_MATCHES = 4;
const answers = new Map(SEARCH.cases.map((each) => [each.name, each]));

function matchLine(name) {
  const { page, trigger, extents, workaround } = answers.get(name);
  const ranges = extents.map(([where, found, fixed, isUnlike, silence]) => {
    const fix = el("b", {}, fixed ? `fixed in ${fixed}` : "no fix known");
    return el("p", {}, `${where}: found in ${found}, `, fix, " ", silence && el("span", { class: "tag silent" }, silence), isUnlike && el("span", { class: "quiet" }, " (not the report's symptom)"));
  });
  return el(
    "li", { class: "change" },
    el("p", {}, el("a", { class: "name", href: `cases/${page}.html` }, name)),
    el("p", { class: "quiet" }, trigger),
    ranges.length ? ranges : el("p", {}, "No measured release shows it."),
    workaround && el("p", {}, `Way round: ${workaround}`),
  );
}

function drawMatches(chosen) {
  const query = chosen.get("q");
  const found = searchNames(query);
  const list = (names) => el("ul", { class: "changes" }, names.map(matchLine));
  const rest = found.slice(FIRST_MATCHES);
  const parts = found.length
    ? [
      el("p", { class: "quiet" }, `${counted(found.length, "case")} like this, the likeliest first.`),
      list(found.slice(0, FIRST_MATCHES)),
      rest.length > 0 && lazyDetails("more matches", {}, `${rest.length} more`, () => list(rest)),
    ]
    : [query.trim() && el("p", {}, "No known case is like this. ", el("code", {}, "torchrepro check -- train.py"), " looks for the faulty call in your own program.")];
  document.getElementById("matches").replaceChildren(...parts.filter(Boolean));
}

bindToUrl(document.getElementById("search-form"), drawMatches);
