"""The searches to which both `doctor --explain` and the dashboard are held."""

from support import ROOT
from torchrepro.services import catalog, files

EXAMPLES = files.read_toml(ROOT / "tests/symptom_examples.toml")
REPORTS = files.read_toml(ROOT / "tests/report_searches.toml")["search"]


def check_example(search, example):
    found = search(example["query"])
    assert found and found[0] == example.get("first", found[0]), example
    assert set(example.get("finds", ())) <= set(found), example
    assert set(example.get("omits", ())) <= set(catalog.bundled()) - set(found), example


def check_reports(search):
    """Some titles do not tell one operator's cases apart, and one does not name its operator."""
    missed = [each["query"] for each in REPORTS if each["case"] not in search(each["query"])[:3]]
    assert len(REPORTS) == 60 and len(missed) <= 6, missed
