"""Which cases a text is about: a pasted error, an operator's name or a symptom in plain words.

`index` does all that can be done before the text is known. The dashboard ships that index and has
a port of `search`, which one table of examples holds equal to this one.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from torchrepro.model import text
from torchrepro.model.advisories import symptom_words
from torchrepro.model.advisories.records import Advisory
from torchrepro.model.advisories.symptom_words import Concept, WordRole
from torchrepro.model.cells import signatures
from torchrepro.model.cells.failures import stored_faults
from torchrepro.shared.messages.case_info import CaseInfo
from torchrepro.shared.messages.outcomes import FaultKind, Outcome

MOST_CHARACTERS = 20_000
"""Of a longer text the end is read, since a log's error stands there."""
_SHORTEST_PREFIX = 3
_NAMED = 3
"""How much more a word counts in a case's name or symptom than in its description."""
_SYMPTOM_ROLES = (WordRole.SYMPTOM, WordRole.COMPLAINT)
_HEADLINE = re.compile(rf"^(?:{'|'.join(each.value for each in Outcome)})(?:: |$)")
_PREFIX = re.compile(r"compiling failed: |[\w.]*(?:Error|Exception): ")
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
    """The headlines of the failures that were seen, as `signatures.headline` makes them."""


@dataclass(frozen=True)
class IndexedCase:
    name: str
    phrases: tuple[str, ...]
    """A text that holds one of these is this case's error."""
    symptoms: tuple[str, ...]
    weights: dict[str, int]
    """Each of its terms, and what a text that shares the term scores."""


@dataclass(frozen=True)
class SearchIndex:
    entries: tuple[IndexedCase, ...]
    """Among equal scores, the earlier entry comes first."""
    concepts: tuple[Concept, ...] = symptom_words.CONCEPTS
    filler: tuple[str, ...] = tuple(symptom_words.FILLER)
    on_topic: str = symptom_words.ON_TOPIC
    exception: str = symptom_words.EXCEPTION


def search(index: SearchIndex, query: str) -> list[str]:
    """The names of the cases that `query` is about, the likeliest first."""
    return [index.entries[place].name for place in _places(index, query)]


def _places(index: SearchIndex, query: str) -> list[int]:
    entries = dict(enumerate(index.entries))
    if named := [place for place, entry in entries.items() if entry.name == query.strip()]:
        return named
    plain = _plain(query[-MOST_CHARACTERS:])
    concepts, terms = _read(index, plain)
    known = {term for entry in index.entries for term in entry.weights}
    if terms and terms[-1] not in known and len(terms[-1]) >= _SHORTEST_PREFIX:
        # The last word may be half typed.
        terms[-1] = min((each for each in known if each.startswith(terms[-1])), default=terms[-1])
    wanted = {term for term in terms if not re.fullmatch(r"\dd", term)}
    is_all_known = all(term in known or term[0].isdigit() for term in wanted)
    is_error = bool(re.search(index.exception, plain))
    roles = (WordRole.SYMPTOM,) if is_error else _SYMPTOM_ROLES
    symptoms = {each.term for each in concepts if each.role in roles}
    subjects = {each.term for each in concepts if each.role is WordRole.SUBJECT}
    is_on_topic = (
        is_all_known
        or re.search(index.on_topic, plain)
        or any(each.role in (WordRole.SYMPTOM, WordRole.SUBJECT) for each in concepts)
    )
    if not wanted or not is_on_topic:
        return []

    letters = _letters(plain)
    quoted = {
        place: max((len(each) for each in entry.phrases if each in letters), default=0)
        for place, entry in entries.items()
    }
    if any(quoted.values()):
        found = [place for place in entries if quoted[place]]
    elif symptoms:
        found = [place for place, entry in entries.items() if symptoms & set(entry.symptoms)]
        found = _with_most(entries, found, subjects)
    elif subjects and is_all_known and not is_error:
        found = [place for place, entry in entries.items() if subjects <= entry.weights.keys()]
        found = _with_most(entries, found, wanted)
    else:
        found = [place for place, entry in entries.items() if wanted <= entry.weights.keys()]

    def rank(place: int) -> tuple[int, int]:
        return -sum(entries[place].weights.get(term, 0) for term in set(terms)), -quoted[place]

    return sorted(found, key=rank)


def _with_most(entries: Mapping[int, IndexedCase], places: list[int], terms: set[str]) -> list[int]:
    """Those that have the most of `terms`, and at least one if there are any."""
    counts = {place: len(terms & entries[place].weights.keys()) for place in places}
    most = max([*counts.values(), 1 if terms else 0])
    return [place for place in places if counts[place] == most]


def _plain(words: str) -> str:
    spaced = re.sub(r"([a-z])([123]d)", r"\1 \2 ", re.sub(r"0x[0-9a-f]+", " ", words.lower()))
    return " ".join(re.findall(r"[a-z0-9]+", spaced))


def _letters(plain: str) -> str:
    """Without sizes and other numbers, and with a space at each end to match whole words by."""
    return f" {' '.join(re.findall('[a-z]+', re.sub(r'[0-9]x?', '', plain)))} "


def _read(index: SearchIndex, plain: str) -> tuple[list[Concept], list[str]]:
    """A text's concepts, and its terms: those of the concepts, then its other words."""
    concepts = [each for each in index.concepts if re.search(each.pattern, plain)]
    for each in concepts:
        plain = re.sub(each.pattern, " ", plain)
    words = [word for word in plain.split() if word not in index.filler]
    singular = [re.sub(r"([a-z]{2}[a-rt-z])s$", r"\1", word) for word in words]
    return concepts, [*(each.term for each in concepts), *singular]


def index(descriptions: Iterable[Description]) -> SearchIndex:
    """Cases that were seen to fail come first. A term that few cases have weighs more."""
    ordered = sorted(descriptions, key=lambda each: not each.failures)
    strengths = [_strengths(each) for each in ordered]
    holders = Counter(term for each in strengths for term in each)
    rarity = {term: (len(ordered) // count).bit_length() for term, count in holders.items()}
    return SearchIndex(
        tuple(
            IndexedCase(
                each.name,
                _phrases(each),
                _symptoms(each),
                {term: strength * rarity[term] for term, strength in terms.items()},
            )
            for each, terms in zip(ordered, strengths, strict=True)
        )
    )


def _strengths(case: Description) -> dict[str, int]:
    described = _terms(" ".join([case.about, *case.failures]))
    named = [*_terms(" ".join([case.name, *case.symptom])), *_symptoms(case)]
    return dict.fromkeys(described, 1) | dict.fromkeys(named, _NAMED)


def _terms(words: str) -> list[str]:
    """People write both `index_add` and `IndexAdd`, so each such name is found in both forms."""
    parted = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", words)
    names = [name.split("_") for name in re.findall(r"\w+", parted)]
    joined = [first + second for name in names for first, second in pairwise(name)]
    return _read(SearchIndex(()), _plain(" ".join([words, parted, *joined])))[1]


def _symptoms(case: Description) -> tuple[str, ...]:
    """An error's own words are no complaint: "differs" in a message tells of no wrong value."""
    found = set()
    for failure in (*case.symptom, *case.failures):
        message = _HEADLINE.sub("", failure)
        told = _symptoms_in(
            message, _SYMPTOM_ROLES if _is_verdict(message) else (WordRole.SYMPTOM,)
        )
        found |= told or _symptoms_in(failure.removesuffix(message), _SYMPTOM_ROLES)
    return tuple(sorted(found | ({"crash"} if found & {"segfault", "abort"} else set())))


def _symptoms_in(words: str, roles: Sequence[WordRole]) -> set[str]:
    return {each.term for each in _read(SearchIndex(()), _plain(words))[0] if each.role in roles}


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


def describe(case: CaseInfo, advisory: Advisory | None = None) -> Description:
    failures = [each.failure for each in advisory.sightings if each.failure] if advisory else []
    headlines = {signatures.headline(each.kind.value, each.signature) for each in failures}
    about = [case.trigger, case.family, case.source, *(each.name for each in case.variants)]
    return Description(
        case.name, " ".join(filter(None, about)), case.symptom, tuple(sorted(headlines))
    )


def matching(
    query: str, cases: Iterable[CaseInfo], advisories: Mapping[str, Advisory] | None = None
) -> list[CaseInfo]:
    """`search` among cases. Their advisories add the errors that published runs met."""
    by_name = {case.name: case for case in sorted(cases, key=lambda case: not case.seen)}
    described = (describe(case, (advisories or {}).get(name)) for name, case in by_name.items())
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
