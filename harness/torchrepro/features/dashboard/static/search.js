// A port of `search` in model/symptoms.py, which also builds the index. A test holds the two equal.
"use strict";

const SHORTEST_PREFIX = 3;
const { entries, concepts: allConcepts, filler, on_topic: onTopic, exception } = SEARCH.index;
for (const entry of entries) entry.weights = new Map(Object.entries(entry.weights));
const knownTerms = new Set(entries.flatMap((entry) => [...entry.weights.keys()]));

function plainWords(text) {
  const spaced = text.toLowerCase().replace(/0x[0-9a-f]+/g, " ").replace(/([a-z])([123]d)/g, "$1 $2 ");
  return (spaced.match(/[a-z0-9]+/g) ?? []).join(" ");
}

const lettersOf = (plain) => ` ${(plain.replace(/[0-9]x?/g, "").match(/[a-z]+/g) ?? []).join(" ")} `;

function readTerms(plain) {
  const concepts = allConcepts.filter((each) => new RegExp(each.pattern).test(plain));
  const rest = concepts.reduce((text, each) => text.replace(new RegExp(each.pattern, "g"), " "), plain);
  const words = rest.split(" ").filter((word) => word && !filler.includes(word));
  return [concepts, [...concepts.map((each) => each.term), ...words.map((word) => word.replace(/([a-z]{2}[a-rt-z])s$/, "$1"))]];
}

function withMost(found, terms) {
  const counts = found.map((entry) => terms.filter((term) => entry.weights.has(term)).length);
  const most = Math.max(...counts, terms.length ? 1 : 0);
  return found.filter((_, place) => counts[place] === most);
}

// The names of the cases that the text is about, the likeliest first.
function search(query) {
  const named = entries.filter((entry) => entry.name === query.trim());
  if (named.length) return named.map((entry) => entry.name);
  const plain = plainWords(query.slice(-SEARCH.mostCharacters));
  const [concepts, terms] = readTerms(plain);
  const last = terms.at(-1);
  if (last?.length >= SHORTEST_PREFIX && !knownTerms.has(last)) {
    terms[terms.length - 1] = [...knownTerms].filter((each) => each.startsWith(last)).sort()[0] ?? last;
  }
  const distinct = [...new Set(terms)];
  const wanted = distinct.filter((term) => !/^\dd$/.test(term));
  const isAllKnown = wanted.every((term) => knownTerms.has(term) || /^\d/.test(term));
  const isError = new RegExp(exception).test(plain);
  const termsOf = (...roles) => [...new Set(concepts.filter((each) => roles.includes(each.role)).map((each) => each.term))];
  const [symptoms, subjects] = [isError ? termsOf("symptom") : termsOf("symptom", "complaint"), termsOf("subject")];
  const isOnTopic = isAllKnown || new RegExp(onTopic).test(plain) || termsOf("symptom", "subject").length;
  if (!wanted.length || !isOnTopic) return [];

  const letters = lettersOf(plain);
  const quoted = new Map(entries.map((entry) => [entry, Math.max(0, ...entry.phrases.filter((each) => letters.includes(each)).map((each) => each.length))]));
  const having = (all) => entries.filter((entry) => all.every((term) => entry.weights.has(term)));
  let found = entries.filter((entry) => quoted.get(entry));
  if (!found.length) {
    if (symptoms.length) found = withMost(entries.filter((entry) => symptoms.some((each) => entry.symptoms.includes(each))), subjects);
    else found = subjects.length && isAllKnown && !isError ? withMost(having(subjects), wanted) : having(wanted);
  }
  const scores = new Map(found.map((entry) => [entry, distinct.reduce((sum, term) => sum + (entry.weights.get(term) ?? 0), 0)]));
  return found.sort((x, y) => scores.get(y) - scores.get(x) || quoted.get(y) - quoted.get(x)).map((entry) => entry.name);
}

// As `search`, and then the cases whose name holds the text: a table is often filtered by a few letters.
function searchNames(query) {
  const part = query.trim().toLowerCase();
  const holders = entries.map((entry) => entry.name).filter((name) => part && name.toLowerCase().includes(part));
  return [...new Set([...search(query), ...holders])];
}

// A one-line field would drop a pasted traceback's line breaks, and so join its words.
document.addEventListener("paste", (event) => {
  const [field, text] = [event.target, event.clipboardData.getData("text")];
  if (!field.matches?.("input[type=search]") || !/[\r\n]/.test(text)) return;
  event.preventDefault();
  field.setRangeText(text.replace(/\s+/g, " "), field.selectionStart, field.selectionEnd, "end");
  field.dispatchEvent(new Event("input", { bubbles: true }));
});

document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.name === "q") return;
  event.preventDefault();
  document.querySelector("[name=q]").focus();
});
