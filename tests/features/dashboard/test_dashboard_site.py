"""The site's files, and the folder that they are written to."""

import csv
import json
import os
import resource
import shlex
import shutil
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import pytest

from dashboard_support import Results, both, failing
from support import SAMPLES, Project, cell, run
from torchrepro.cli import main
from torchrepro.features.dashboard import names, site
from torchrepro.features.dashboard.history.states import CellState, state_of
from torchrepro.features.dashboard.publishing import output
from torchrepro.model.changes.nights import JobStatus
from torchrepro.model.errors import UserError
from torchrepro.services import advisory_files
from torchrepro.services.history import archive, store, summaries

ATOM = "{http://www.w3.org/2005/Atom}"


@pytest.fixture
def results(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = Results(tmp_path)
    found.run(both(), both("lstm"))
    return found


def test_a_compile_cell_shows_its_graph_breaks_and_does_not_miss_cudnn(results):
    compiled = cell(mode="cuda-compile", backend=("inductor",), graph_breaks=("<print>",))
    results.run([*both(), compiled], gpu="H100")
    results.build()
    pages = b"".join(text for name, text in results.files().items() if name.endswith(".html"))
    assert b"cuda-compile" in pages
    assert b"&lt;print&gt;" in pages
    assert b"never reached cuDNN" not in pages


def test_the_feed_tells_each_change_under_an_id_that_lasts(results):
    def entries():
        assert main(["dashboard", "--url", "https://example.org/compat"]) == 0
        found = ElementTree.parse(results.out / "feed.xml").iter(f"{ATOM}entry")
        return {each.findtext(f"{ATOM}id"): each for each in found}

    results.run(failing(), both("lstm"), torch="2.12.0")
    ((name, entry),) = entries().items()
    assert entry.findtext(f"{ATOM}title") == "main on Xeon (AVX2): 2 newly failing"
    assert "torch 2.11.0+cu130 \u2192 2.12.0" in "".join(entry.itertext())
    link = entry.find(f"{ATOM}link").get("href")
    assert (results.out / link.removeprefix("https://example.org/compat/")).is_file()
    results.job(JobStatus.UNBUILT, message="no such wheel")
    newest, older = entries().items()
    assert older[0] == name and "no such wheel" in "".join(newest[1].itertext())


def test_an_environments_badge_shows_its_worst_hardware(results):
    results.run(failing(), both("lstm"), cpu="EPYC")
    results.run(failing(known=True), both("lstm"), env="old")
    results.build()
    labels = [ElementTree.parse(results.out / f"badges/{n}.svg") for n in ("main", "old")]
    said = [each.getroot().get("aria-label").split(" \u00b7")[0] for each in labels]
    assert said == [
        "main on EPYC (AVX2): failing, 1 new fault (0 silent)",
        "old: as expected, 1 known fault (0 silent)",
    ]


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " =1", "a;=1", "a\n=1"])
def test_no_text_becomes_a_formula(results, text):
    results.run(failing(text, signature=text), env=text)
    results.build()
    for path in results.out.glob("data/*.csv"):
        for delimiter in ",;":
            with path.open(newline="") as file:
                fields = [each for row in csv.reader(file, delimiter=delimiter) for each in row]
            assert not [each for each in fields if each.lstrip().startswith(tuple("=+-@"))]
    assert text in {row["message"] for row in results.data("cells")}


def test_names_stay_inside_the_site_and_apart(results, tmp_path):
    hostile = [
        "../../out",
        "/etc/x",
        "..",
        ".",
        "",
        "a/b",
        "a-b",
        "A-b",
        "x" * 500,
        "\0\ud800\uffff",
    ]
    for name in hostile:
        results.run(failing(name, signature=name, file=name), env=name or None)
    results.build()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["results", "site"]
    assert len(list(results.out.glob("cases/*.html"))) == len(hostile) + 2
    for path in [results.out / "feed.xml", *results.out.glob("badges/*")]:
        assert ElementTree.parse(path).getroot() is not None
    assert names.slug("lstm_long") == "lstm_long"


def test_the_command_is_quoted_and_only_named_source_is_published(results, tmp_path):
    own = tmp_path / "mine/case_x.py"
    own.parent.mkdir()
    own.write_text("from torchrepro import case\nPRIVATE = '<b>'\n")
    results.run(failing("$(id) 'x", file="mine/case_x.py"), env="a b")
    results.run(failing("batchnorm_long_view", file="forum/case_batchnorm_long_view.py"))
    results.build()
    commands = [shlex.split(row["command"])[2:] for row in results.data("cells")]
    assert ["mine/case_x.py::$(id) 'x[reported-cpu-native]", "--env=a b", "--strict"] in commands
    assert ["batchnorm_long_view[reported-cpu-native]", "--env=main", "--strict"] in commands
    assert b"BatchNorm1d over one feature" in results.files()["cases/batchnorm_long_view.html"]
    assert b"PRIVATE" not in b"".join(results.files().values())
    results.build(cases=["mine"])
    page = results.files()[f"cases/{names.slug('$(id) ' + chr(39) + 'x')}.html"]
    assert b"PRIVATE" in page and b"&lt;b&gt;" in page


DAMAGE = {
    "binary": lambda text: b"\xff\x00" * 50,
    "empty": lambda text: b"",
    "newer": lambda text: text.replace(b'"format": 1', b'"format": 99'),
    "no time": lambda text: text.replace(b'"started": "', b'"started": "noon '),
    "torn": lambda text: text.replace(b'"outcome"', b"\n", 1),
    "outcome": lambda text: text.replace(b'"pass"', b'"fine"'),
    "case": lambda text: text.replace(b'"conv"', b"[1]"),
    "message": lambda text: text.replace(b'"message": null', b'"message": 5'),
    "two runs": lambda text: text + text,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_named_and_the_rest_still_show(results, capsys, damage):
    path = results.run(both(), both("lstm"))
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    (results.folder / "bad.nightly.json").write_text('{"format": 1, "id": 3}')
    assert main(["dashboard"]) == 0
    warnings, page = capsys.readouterr().err, (results.out / "index.html").read_text()
    assert all(
        name in each for name in (path.name, "bad.nightly.json") for each in (warnings, page)
    )
    (stack,) = results.data("stacks")
    owner_is_known = damage not in ("binary", "empty", "no time")
    assert (stack["pass"], stack["state"]) == (4, "incomplete" if owner_is_known else "as expected")


def test_no_results_is_an_error_that_leaves_the_last_site(results, capsys):
    results.build()
    before = results.files()
    next(results.folder.iterdir()).write_text("?")
    assert main(["dashboard"]) == main(["dashboard", "--results", "absent"]) == 2
    said = capsys.readouterr().err
    assert "holds no readable run" in said and "absent: no such results folder" in said
    assert results.files() == before


def test_a_build_that_cannot_write_leaves_the_last_site_whole(results, tmp_path):
    results.build()
    before = results.files()
    results.run(failing())
    user = Project(tmp_path)
    limit = (resource.RLIMIT_FSIZE, (30_000, 30_000))
    ended = user.finish(
        user.start("torchrepro", "dashboard", preexec_fn=lambda: resource.setrlimit(*limit))
    )
    assert ended.status == 2 and "the site cannot be written there" in ended.err
    assert results.files() == before


def test_only_its_own_files_are_removed(results, tmp_path):
    path = results.run(failing("gone"))
    results.build()
    mine = [results.out / "CNAME", results.out / "cases/notes.html", tmp_path / "outside.txt"]
    for each in mine:
        each.write_text("mine")
    manifest = json.loads((results.out / output.MANIFEST).read_text())
    manifest["files"] += ["../outside.txt", str(mine[2])]
    (results.out / output.MANIFEST).write_text(json.dumps(manifest))
    path.unlink()
    results.build()
    assert not (results.out / "cases/gone.html").exists()
    assert [each.read_text() for each in mine] == ["mine"] * 3


def test_it_neither_overwrites_a_users_file_nor_follows_a_link(results, tmp_path):
    results.out.mkdir()
    (results.out / "index.html").write_text("mine")
    with pytest.raises(UserError, match=r"index\.html: torchrepro did not write it"):
        results.build()
    (results.out / "index.html").rename(tmp_path / "index.html")
    (results.out / "cases").symlink_to(tmp_path)
    with pytest.raises(UserError, match="a link leads it out"):
        results.build()
    assert sorted(os.listdir(tmp_path)) == ["index.html", "results", "site"]


def test_builds_at_once_give_the_same_site(results):
    results.build()
    alone = results.files()
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: results.build(), range(3)))
    assert results.files() == alone


def test_the_cache_saves_reading_and_changes_nothing(results, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHREPRO_CACHE", str(tmp_path / "cache"))
    results.build()
    cold, read, pack = results.files(), [], summaries.pack
    monkeypatch.setattr(summaries, "pack", lambda path: read.append(path) or pack(path))
    results.build()
    assert (read, results.files()) == ([], cold)
    next((tmp_path / "cache/dashboard").iterdir()).write_bytes(b"damaged" * 500)
    results.build()
    assert results.files() == cold
    (path,) = results.folder.iterdir()
    path.write_text(path.read_text().replace('"pass"', '"slow"'))
    assert results.build().stacks[0].verdict.word == "Failing"


def test_samples_of_each_stored_format_still_open(tmp_path):
    (tmp_path / "site").mkdir()
    shutil.copy(SAMPLES / "site-manifest-1.json", tmp_path / "site" / output.MANIFEST)
    (tmp_path / "site/index.html").write_text("from the last build")
    overview = site.build([SAMPLES / "nightly"], tmp_path / "site")
    assert not overview.damaged
    assert [each.verdict.word for each in overview.stacks] == ["Did not build", "Failing"]
    assert "torch 2.5.1" in (tmp_path / "site/index.html").read_text()


def test_a_published_failure_is_known_though_it_was_new_to_its_run(tmp_path):
    for name in (advisory_files.bundled().runs[0], "mine"):
        store.RunWriter(tmp_path, run(id=name).header).add(failing()[0])
    found = {each.header.id == "mine": each.behaviours for each in archive.read([tmp_path]).runs}
    assert (state_of(*found[False]), state_of(*found[True])) == (CellState.KNOWN, CellState.NEW)
