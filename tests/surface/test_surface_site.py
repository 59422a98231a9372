"""The site's addresses, anchors, feed ids and data files."""

import csv
import json
import re
from xml.etree import ElementTree

import pytest
from surface_support import key_paths, missing

ATOM = "{http://www.w3.org/2005/Atom}"


def write_a_slowdown(shell):
    """Eight nights of a sample's timed cell. The last four are three times slower."""
    header, *rest = shell.records("samples/run-1.jsonl")
    cell = next(each for each in rest if each.get("timing"))
    cell = {**cell, "case": "Timed Case", "outcome": "pass", "signature": None, "errors": []}
    for night in range(1, 9):
        factor, started = 3000 if night > 4 else 1000, f"2026-12-{night + 16}T01:00:00.000Z"
        timing = {
            **cell["timing"],
            "median_s": cell["timing"]["median_s"] * factor,
            "samples_s": [each * factor for each in cell["timing"]["samples_s"]],
        }
        lines = [
            {**header, "id": f"night-{night}", "started": started, "environment": "timed"},
            {**cell, "timing": timing},
            {"kind": "end", "finished": started},
        ]
        (shell.folder / f"night-{night}.jsonl").write_text(
            "".join(json.dumps(each) + "\n" for each in lines)
        )


@pytest.fixture(scope="module")
def site(new_shell):
    shell = new_shell()
    write_a_slowdown(shell)
    shell.run("mkdir more && mv night-*.jsonl samples/run-1.jsonl more")
    shell.run(
        "torchrepro dashboard --results samples/nightly --results more --out public "
        "--url https://example.org/site"
    )
    return shell.folder / "public"


def test_addresses(site):
    patterns = ["**/*.html", "feed.xml", "badges/*", "data/*.json", "data/*.csv", ".*.json"]
    found = [str(path.relative_to(site)) for each in patterns for path in site.glob(each)]
    assert missing("site_addresses", found) == []


def test_anchors_and_query_parameters(site):
    found = []
    for path in site.glob("**/*.html"):
        page, text = path.relative_to(site), path.read_text()
        found += [f"{page}#{each}" for each in re.findall(r'<section[^>]* id="(.+?)"', text)]
        fields = re.findall(r'<(?:input|select)[^>]* name="(.+?)"', text)
        found += [f"{page}?{each}" for each in fields]
    assert missing("site_anchors", found) == []


def test_feed_ids(site):
    feed = ElementTree.parse(site / "feed.xml").getroot()
    found = [f"{feed.findtext(f'{ATOM}id')} the feed"]
    for entry in feed.iter(f"{ATOM}entry"):
        found.append(f"{entry.findtext(f'{ATOM}id')} {entry.find(f'{ATOM}link').get('href')}")
    assert missing("feed_ids", found) == []


@pytest.mark.parametrize("name", ["stacks", "cells", "changes"])
def test_data_files(site, name):
    data = json.loads((site / f"data/{name}.json").read_text())
    assert data["format"] == 1
    assert missing(f"site_{name}_keys", key_paths(data)) == []
    with (site / f"data/{name}.csv").open(newline="") as file:
        columns, *rows = csv.reader(file)
    assert len(rows) == len(data[name])
    numbered = [f"{number:02} {column}" for number, column in enumerate(columns, 1)]
    assert missing(f"site_{name}_columns", numbered) == []
