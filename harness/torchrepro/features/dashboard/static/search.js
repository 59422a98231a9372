// MiniSearch ranks the cases. The index, the vocabulary and the rules are those of symptoms.py.
"use strict";

const INDEX = SEARCH.index;
const entries = INDEX.entries.map((each, id) => ({ ...each, id, held: new Set(Object.values(each.fields).join(" ").split(" ")) }));
const knownTerms = new Set(entries.flatMap((each) => [...each.held]));
const namedTerms = new Set(entries.flatMap((each) => each.fields.title.split(" ")));
let engine = null;

function scoresOf(terms) {
  if (!engine) {
    engine = new MiniSearch({ fields: Object.keys(INDEX.boosts) });
    engine.addAll(entries.map(({ id, fields }) => ({ id, ...fields })));
  }
  const fuzzy = (term) => !knownTerms.has(term) && /^[a-z]{6,}$/.test(term) && 0.2;
  return new Map(engine.search(terms.join(" "), { boost: INDEX.boosts, fuzzy }).map(({ id, score }) => [id, score]));
}

function plainWords(text) {
  const spaced = text.toLowerCase().replace(/0x[0-9a-f]+/g, " ").replace(/([a-z])([123]d)/g, "$1 $2 ");
  return (spaced.replace(/\bv?([12])\.(\d\d?)(\.\d)?\b/g, " $1x$2 ").match(/[a-z0-9]+/g) ?? []).join(" ");
}

function readTerms(plain) {
  const concepts = INDEX.concepts.filter((each) => new RegExp(each.pattern).test(plain));
  const rest = concepts.reduce((text, each) => text.replace(new RegExp(each.pattern, "g"), " "), plain);
  const words = rest.split(" ").filter((word) => word && !INDEX.filler.includes(word));
  return [concepts, [...concepts.map((each) => each.term), ...words.map((word) => word.replace(new RegExp(INDEX.ending), ""))]];
}

// The names of the cases that the text is about, the likeliest first.
function search(whole) {
  const query = whole.slice(-INDEX.most_characters);
  if (entries.some((each) => each.name === query.trim())) return [query.trim()];
  const plain = plainWords(query);
  const [concepts, terms] = readTerms(plain);
  const last = terms.at(-1);
  if (last?.length > 3 && !knownTerms.has(last)) terms[terms.length - 1] = [...namedTerms].filter((each) => each.startsWith(last)).sort()[0] ?? last;
  let wanted = [...new Set(terms)].filter((term) => !/^\dd$/.test(term));
  const unknown = wanted.filter((term) => !knownTerms.has(term) && !/^\d/.test(term)).length;
  const [symptoms, subjects] = ["symptom", "subject"].map((role) => concepts.filter((each) => each.role === role).map((each) => each.term));
  const isReport = subjects.length && concepts.some((each) => each.role === "complaint");
  const isOnTopic = !unknown || symptoms.length || isReport || new RegExp(INDEX.on_topic).test(plain);
  if (!isOnTopic && !(wanted.some((term) => namedTerms.has(term)) && (unknown === 1 || 2 * unknown < wanted.length))) return [];

  const letters = ` ${(plain.replace(/[0-9]x?/g, "").match(/[a-z]+/g) ?? []).join(" ")} `;
  const scores = scoresOf([...new Set(terms), ...subjects]);
  const quoted = new Map(entries.flatMap((each) => {
    const lengths = each.phrases.filter((phrase) => letters.includes(phrase)).map((phrase) => phrase.length);
    return lengths.length ? [[each, Math.max(...lengths)]] : [];
  }));
  const told = concepts.filter((each) => ["symptom", "complaint"].includes(each.role)).map((each) => each.term);
  const score = (each) => (told.some((term) => each.held.has(term)) ? 2 : 1) * (scores.get(each.id) ?? 0) * (1 + (quoted.get(each) ?? 0) / INDEX.quote);
  const shared = (each, some) => some.filter((term) => each.held.has(term)).length;
  let found = entries.filter((each) => scores.has(each.id) || quoted.has(each)).sort((x, y) => score(y) - score(x));
  if (new RegExp(`${INDEX.exception}:`).test(query.toLowerCase())) {
    found = found.filter((each) => (quoted.size ? quoted.has(each) : shared(each, symptoms) || shared(each, wanted) === wanted.length));
    wanted = subjects;
  }
  const most = found.length ? shared(found[0], wanted) : 0;
  const least = wanted.length <= INDEX.few_terms ? most : most / 2;
  return found.filter((each) => quoted.has(each) || shared(each, wanted) >= least).map((each) => each.name);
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
