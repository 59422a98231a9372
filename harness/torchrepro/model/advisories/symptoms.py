"""Which cases a text is about: a pasted error, an operator's name or a symptom in plain words.

`index` does all that can be done before the text is known. SQLite's FTS5 ranks the cases here, and
MiniSearch does on the dashboard, which ships that index. One table of examples holds both.
"""

import functools
import re
import sqlite3
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from torchrepro.model import text
from torchrepro.model.advisories import ranges, symptom_words
from torchrepro.model.advisories.records import Advisory
from torchrepro.model.advisories.symptom_words import Concept, WordRole
from torchrepro.model.cells import signatures
from torchrepro.model.cells.failures import stored_faults
from torchrepro.shared.messages.case_info import CaseInfo
from torchrepro.shared.messages.outcomes import FaultKind, Outcome

MOST_CHARACTERS = 20_000
"""Of a longer text the end is read, since a log's error stands there."""
_BOOSTS = {"title": 4, "symptom": 2, "about": 1.5, "code": 1}
"""A case's name holds its operator, and often its dtype."""
_SLOTS = ", ".join("?" * len(_BOOSTS))
_FEW_TERMS = 3
"""A text this short is a filter: each case must have as many of its terms as the best has."""
_QUOTE = 20
"""Quoting this many letters of a case's error doubles its score."""
_SYMPTOM_ROLES = (WordRole.SYMPTOM, WordRole.COMPLAINT)
_HEADLINE = re.compile(rf"^(?:{'|'.join(each.value for each in Outcome)})(?:: |$)")
_PREFIX = re.compile(r"compiling failed: |[\w.]*(?:Error|Exception): ")
_FILLER = frozenset(symptom_words.FILLER)
_FAULT_KINDS = tuple(kind.value for kind in FaultKind)


@dataclass(frozen=True)
class Description:
    """What can be searched of one case."""

    name: str
    about: str = ""
    """Its trigger, family, report, variants: any words by which it should be found."""
    symptom: tuple[str, ...] = ()
    """Phrases of the reported failure."""
    failures: tuple[str, ...] = ()
    """The headlines of the failures that were seen, as `signatures.headline` makes them, and what
    crashes printed."""
    code: str = ""


@dataclass(frozen=True)
class IndexedCase:
    name: str
    phrases: tuple[str, ...]
    """A text that holds one of these is this case's error."""
    fields: dict[str, str]
    """Its terms, for each key of the boosts."""


@dataclass(frozen=True)
class SearchIndex:
    entries: tuple[IndexedCase, ...]
    """Among equal scores, the earlier entry comes first."""
    boosts: dict[str, float] = field(default_factory=_BOOSTS.copy)
    concepts: tuple[Concept, ...] = symptom_words.CONCEPTS
    filler: tuple[str, ...] = tuple(symptom_words.FILLER)
    ending: str = symptom_words.ENDING
    on_topic: str = symptom_words.ON_TOPIC
    exception: str = symptom_words.EXCEPTION
    few_terms: int = _FEW_TERMS
    quote: int = _QUOTE
    most_characters: int = MOST_CHARACTERS

    @functools.cached_property
    def held(self) -> list[set[str]]:
        return [set(" ".join(each.fields.values()).split()) for each in self.entries]

    @functools.cached_property
    def _database(self) -> sqlite3.Connection:
        database = sqlite3.connect(":memory:", check_same_thread=False)
        weakref.finalize(self, database.close)
        database.execute(f"CREATE VIRTUAL TABLE cases USING fts5({', '.join(_BOOSTS)})")
        rows = ([each.fields[name] for name in _BOOSTS] for each in self.entries)
        database.executemany(f"INSERT INTO cases VALUES ({_SLOTS})", rows)
        return database

    def scores(self, terms: Sequence[str]) -> dict[int, float]:
        """By BM25, of each entry that has any of the terms. One given twice counts twice."""
        ask = f"SELECT rowid - 1, -bm25(cases, {_SLOTS}) FROM cases(?)"
        return dict(self._database.execute(ask, [*_BOOSTS.values(), " OR ".join(terms) or '""']))


def search(index: SearchIndex, query: str) -> list[str]:
    """The names of the cases that `query` is about, the likeliest first."""
    entries, query = index.entries, query[-MOST_CHARACTERS:]
    if any(each.name == query.strip() for each in entries):
        return [query.strip()]
    plain = _plain(query)
    concepts, terms = _read(plain)
    held, known = index.held, set().union(*index.held)
    named = {term for each in entries for term in each.fields["title"].split()}
    if terms and terms[-1] not in known and len(terms[-1]) > 3:  # It may be half typed.
        terms[-1] = min((each for each in named if each.startswith(terms[-1])), default=terms[-1])
    wanted = {each for each in terms if not re.fullmatch(r"\dd", each)}
    unknown = sum(each not in known and not each[0].isdigit() for each in wanted)
    symptoms = {each.term for each in concepts if each.role is WordRole.SYMPTOM}
    subjects = {each.term for each in concepts if each.role is WordRole.SUBJECT}
    is_report = {WordRole.SUBJECT, WordRole.COMPLAINT} <= {each.role for each in concepts}
    is_on_topic = not unknown or symptoms or is_report or re.search(index.on_topic, plain)
    if not (is_on_topic or (wanted & named and (unknown == 1 or 2 * unknown < len(wanted)))):
        return []

    letters, scores = _letters(plain), index.scores([*sorted(set(terms)), *subjects])
    quoted = {
        at: max(lengths)
        for at, each in enumerate(entries)
        if (lengths := [len(phrase) for phrase in each.phrases if phrase in letters])
    }
    worth = {at: scores.get(at, 0) * (1 + quoted.get(at, 0) / _QUOTE) for at in {*scores, *quoted}}
    told = {each.term for each in concepts if each.role in _SYMPTOM_ROLES}
    # A case that has the symptom counts double, since its kin share most other words.
    found = sorted(worth, key=lambda at: (-worth[at] * (2 if told & held[at] else 1), at))
    if re.search(index.exception + ":", query.lower()):
        # Most errors are the program's own, so a few words in common are not enough.
        alike = [at for at in found if symptoms & held[at] or wanted <= held[at]]
        found, wanted = [at for at in found if at in quoted] or alike, subjects
    most = len(wanted & held[found[0]]) if found else 0
    least = most if len(wanted) <= _FEW_TERMS else most / 2
    return [entries[at].name for at in found if at in quoted or len(wanted & held[at]) >= least]


def _plain(words: str) -> str:
    spaced = re.sub(r"([a-z])([123]d)", r"\1 \2 ", re.sub(r"0x[0-9a-f]+", " ", words.lower()))
    spaced = re.sub(r"\bv?([12])\.(\d\d?)(\.\d)?\b", r" \1x\2 ", spaced)  # A release is one term.
    return " ".join(re.findall(r"[a-z0-9]+", spaced))


def _letters(plain: str) -> str:
    """Without sizes and other numbers, and with a space at each end to match whole words by."""
    return f" {' '.join(re.findall('[a-z]+', re.sub(r'[0-9]x?', '', plain)))} "


def _read(plain: str) -> tuple[list[Concept], list[str]]:
    """A text's concepts, and its terms: those of the concepts, then its other words."""
    concepts = [each for each in symptom_words.CONCEPTS if re.search(each.pattern, plain)]
    for each in concepts:
        plain = re.sub(each.pattern, " ", plain)
    words = " ".join(word for word in plain.split() if word not in _FILLER)
    stems = re.sub(symptom_words.ENDING, "", words).split()
    return concepts, [*(each.term for each in concepts), *stems]


def index(descriptions: Iterable[Description]) -> SearchIndex:
    """Cases that were seen to fail come first."""
    return SearchIndex(tuple(map(_indexed, sorted(descriptions, key=lambda e: not e.failures))))


def _indexed(case: Description) -> IndexedCase:
    fields = (
        _terms(case.name),
        [*_symptoms(case), *_terms(" ".join(case.symptom))],
        _terms(" ".join([case.about, *case.failures])),
        [term for word in re.findall(r"[\w.]+", case.code) for term in _terms(word)],
    )
    joined = (" ".join(dict.fromkeys(each)) for each in fields)
    return IndexedCase(case.name, _phrases(case), dict(zip(_BOOSTS, joined, strict=True)))


@functools.cache
def _terms(words: str) -> list[str]:
    """People write both `index_add` and `IndexAdd`, so each such name is found in both forms.

    A case is found by a symptom only if it has that symptom, and not if it only names it.
    """
    parted = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", words)
    names = [name.split("_") for name in re.findall(r"\w+", parted)]
    joined = [first + second for name in names for first, second in pairwise(name)]
    concepts, terms = _read(_plain(" ".join([*dict.fromkeys([words, parted]), *joined])))
    symptoms = {each.term for each in concepts if each.role in _SYMPTOM_ROLES}
    return [each for each in terms if each not in symptoms]


def _symptoms(case: Description) -> tuple[str, ...]:
    """An error's own words are no complaint: "differs" in a message tells of no wrong value."""
    found = set()
    for failure in (*case.symptom, *case.failures):
        message = _HEADLINE.sub("", failure)
        told = _symptoms_in(
            message, _SYMPTOM_ROLES if _is_verdict(message) else (WordRole.SYMPTOM,)
        )
        found |= told or _symptoms_in(failure.removesuffix(message), _SYMPTOM_ROLES)
        found |= set() if _is_verdict(message) else {"crash"}  # People call an exception so too.
    return tuple(sorted(found))


def _symptoms_in(words: str, roles: Sequence[WordRole]) -> set[str]:
    return {each.term for each in _read(_plain(words))[0] if each.role in roles}


def _is_verdict(message: str) -> bool:
    """Whether the words are the harness's own, about values or time, rather than torch's."""
    return bool(stored_faults(message)) or message.endswith(_FAULT_KINDS) or "far above" in message


def _phrases(case: Description) -> tuple[str, ...]:
    messages = (_HEADLINE.sub("", each) for each in (*case.symptom, *case.failures))
    phrases = {_phrase(each) for each in messages if not _is_verdict(each)}
    says_nothing = rf"\s*(?:{symptom_words.EXCEPTION})?\s*"
    return tuple(sorted(each for each in phrases if not re.fullmatch(says_nothing, each)))


def _phrase(message: str) -> str:
    """The first sentence, less what varies: its numbers, its paths and its exception's name."""
    sentence = max(re.split(r"\b(?:PATH|URL)\b", message.partition(". ")[0]), key=len)
    sentence = re.sub(r"\b(?:N|ADDRESS)\b", " ", sentence).removeprefix("compiling failed: ")
    while (prefix := _PREFIX.match(sentence)) and len(sentence[prefix.end() :].split()) > 2:
        sentence = sentence[prefix.end() :]
    return _letters(_plain(sentence))


def describe(case: CaseInfo, advisory: Advisory | None = None, code: str = "") -> Description:
    failures = [each.failure for each in advisory.sightings if each.failure] if advisory else []
    headlines = {signatures.headline(each.kind.value, each.signature) for each in failures}
    about = [
        case.trigger,
        case.family,
        case.source,
        *(each.name for each in case.variants),
    ]
    if advisory:
        headlines.update(advisory.crash_messages)
        about += [str(each.first) for each in ranges.of_advisory(advisory) if each.before]
    words = " ".join(filter(None, about))
    return Description(case.name, words, case.symptom, tuple(sorted(headlines)), code)


def matching(
    query: str,
    cases: Iterable[CaseInfo],
    advisories: Mapping[str, Advisory] | None = None,
    code_of: Callable[[CaseInfo], str] = lambda _: "",
) -> list[CaseInfo]:
    """`search` among cases. Their advisories add the errors that published runs met."""
    by_name = {case.name: case for case in sorted(cases, key=lambda case: not case.seen)}
    described = (describe(c, (advisories or {}).get(n), code_of(c)) for n, c in by_name.items())
    return [by_name[name] for name in search(index(described), query)]


def explanation(case: CaseInfo) -> str:
    """A case with its trigger and its known way round."""
    title = case.name + (" (a documented limit)" if case.kind == "limit" else "")
    rows = [
        ["trigger", case.trigger or "not described"],
        ["way round", case.workaround or "none known"],
        ["report", case.source or "none"],
        ["check", f"torchrepro run {case.name}"],
    ]
    return "\n".join([title, *text.table(rows, "  ")])
