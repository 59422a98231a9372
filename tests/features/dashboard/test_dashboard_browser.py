"""The site in a real Chromium, from file://."""

import os
import re
from importlib import import_module
from urllib.parse import unquote, urlsplit

import pytest

from dashboard_support import Results, both, failing, timed
from support import cell
from torchrepro.features.dashboard import names
from torchrepro.model.changes.nights import ChangedCell, JobStatus
from torchrepro.shared.messages.outcomes import OutputError
from torchrepro.shared.messages.progress import Timing

sync_api = (import_module if os.environ.get("CI") else pytest.importorskip)("playwright.sync_api")
expect = sync_api.expect

HOSTILE = "<img src=x onerror=alert(1)></script><script>alert(2)</script>\"'`${alert(3)}"
REPORT = "https://github.com/pytorch/pytorch/issues/2917"
OLD, NEW = (names.slug(each, "Xeon (AVX2)") for each in ("old", "newest"))
PAGES = [
    "index",
    "faults",
    "matrix",
    "compare",
    "changes",
    f"stacks/{NEW}",
    "cases/conv",
    "cases/norm",
]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    results = Results(tmp_path_factory.mktemp("browser"), days_ago=13.5)
    steady = [
        *failing("pool", known=True),
        *both("script", checked=False),
        *both("vision", "skip", message="needs torchvision"),
    ]
    rest = [*steady, *failing("lstm", known=True), *both("race"), *both("conv", source=REPORT)]
    results.run(rest, timed(1e-3, "norm"), both("rare"), env="old", torch="2.9.0")
    for night in range(10):
        results.run(rest, timed(1e-3 if night < 6 else 2e-3, "norm"), env="newest", report={})
    wrong = {"errors": (OutputError("grad_x", 2e-4, 0.53, 7.0, "NaN"),), "backend": ("onednn",)}
    findings = (
        ChangedCell("race", "reported", "cpu-native", "SIGSEGV", 3, 2),
        ChangedCell("conv", "reported", "cpu-onednn", "grad_x NaN", 3, 0, "wrong on torch 2.12.0"),
    )
    results.run(
        [*steady, *both("lstm"), *timed(2e-3, "norm"), both("race")[1], both("conv")[0]],
        [cell("race", outcome="crash", signature="SIGSEGV")],
        [cell(mode="cpu-onednn", outcome="wrong", signature="grad_x NaN", source=REPORT, **wrong)],
        env="newest",
        torch="2.12.1",
        report={"findings": findings},
    )
    texts = dict.fromkeys(["signature", "message", "location", "file"], HOSTILE)
    lists = dict.fromkeys(["notes", "warnings", "backend", "kernels"], (HOSTILE,))
    odd = cell(
        HOSTILE,
        HOSTILE,
        HOSTILE,
        "slow",
        timing=Timing(1),
        source="javascript:alert(4)",
        **texts,
        **lists,
    )
    results.run([odd], env=HOSTILE, torch=f"1{HOSTILE}", cpu=HOSTILE)
    results.job(JobStatus.UNBUILT, env=HOSTILE, message=HOSTILE)
    results.build()
    return results.out


@pytest.fixture(scope="module")
def tab(browser):
    page, problems = browser.new_page(), []
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", problems.append)
    page.on("requestfailed", problems.append)
    page.on("request", lambda each: each.url.startswith("file:") or problems.append(each.url))
    page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
    return page, problems


@pytest.fixture
def visit(tab, site):
    """Any console message, error, dialog or request outside file:// fails the test."""
    page, problems = tab
    problems.clear()
    page.set_viewport_size({"width": 1300, "height": 900})
    page.emulate_media(color_scheme="light")

    def go(address):
        page.goto(f"{site.as_uri()}/{address}")
        return page

    yield go
    assert problems == []


def rows(page):
    return [each for each in page.locator("#matrix tbody th").all_inner_texts() if "<" not in each]


def test_the_front_page_leads_from_what_broke_to_its_command(visit):
    page = visit("index.html")
    newest, old = (page.locator(f".stacks tr:has(a[href*='{each}.html'])") for each in (NEW, OLD))
    expect(newest).to_contain_text(
        re.compile(r"Failing.*1 new fault \(1 silent\).*2 days ago\s*$", re.S)
    )
    expect(old).to_contain_text("13 days ago stale")
    expect(page.locator("#got-fixed")).to_contain_text("lstm")
    expect(page.locator("#slowed-down")).to_contain_text("2.00x slower")
    expect(page.locator("#newly-broke")).to_contain_text("wrong on torch 2.12.0")
    page.locator("#newly-broke").get_by_role("link", name="conv").click()
    result = page.locator(".result:visible")
    expect(result).to_have_count(1)
    for words in ("grad_x NaN", "onednn", "0.53", "'conv[reported-cpu-onednn]' --env=newest"):
        expect(result).to_contain_text(words)
    expect(page.get_by_role("link", name=REPORT)).to_have_attribute("href", REPORT)
    expect(page.locator(".picture td.absent[title^='2.11.0']")).to_have_count(1)
    page.locator(f"a[href='#{OLD}.reported.cpu-native']").click()
    expect(result).to_contain_text("'conv[reported-cpu-native]' --env=old")
    result.get_by_role("button").click()
    assert page.evaluate("String(getSelection())").startswith("torchrepro run")


def test_filters_narrow_the_matrix_and_live_in_the_url(visit):
    page = visit("matrix.html")
    assert len(rows(page)) == 8
    page.get_by_label("Differences only").check()
    assert rows(page) == ["conv", "lstm", "race"]
    page.get_by_label("Mode").first.select_option("cpu-native")
    assert rows(page) == ["lstm", "race"]
    page.get_by_label("Search").fill("sigsegv")
    page.reload()
    assert page.url.endswith("?q=sigsegv&mode=cpu-native&diff=1") and rows(page) == ["race"]
    assert rows(visit(f"matrix.html?stack={OLD}&state=known")) == ["lstm", "pool"]
    assert rows(visit(f"matrix.html?stack={NEW}&state=not-run")) == ["rare"]
    expect(visit("matrix.html?q=zzz&mode=odd").locator("#count")).to_contain_text("No row")


def test_states_differ_in_more_than_colour(visit):
    page = visit(f"matrix.html?stack={NEW}")
    pairs = "all => all.map(each => [each.classList[1], each.textContent])"
    signs = dict(page.locator("#matrix .sign").evaluate_all(pairs))
    assert set(signs) == {
        "known",
        "new",
        "fixed",
        "flaky",
        "skipped",
        "unchecked",
        "not-run",
        "pass",
    }
    assert len(set(signs.values())) == len(signs)


def test_the_keyboard_reaches_a_cell(visit):
    page = visit(f"matrix.html?stack={NEW}")
    page.keyboard.press("/")
    page.keyboard.type("o")  # It is in most names, which keep their order.
    for _ in range(20):
        if not page.locator("#matrix tbody a:focus").count():
            page.keyboard.press("Tab")
    for key in ("ArrowDown", "ArrowUp", "ArrowRight", "ArrowRight", "Enter"):
        page.keyboard.press(key)
    page.wait_for_url(f"**/conv.html#{NEW}.reported.cpu-onednn", timeout=10_000)


def test_two_stacks_side_by_side(visit):
    page = visit(f"compare.html?a={OLD}&b={NEW}")
    summary = page.locator("#summary")
    expect(summary).to_contain_text(
        re.compile("Not safe as it stands: 2 newly failing, 2 no longer checked.*2 fixed, 2 slower")
    )
    expect(page.locator("details", has_text="Newly failing")).to_contain_text("grad_x NaN")
    page.get_by_role("button", name="Swap").click()
    expect(summary).to_contain_text(
        re.compile("2 newly failing.*2 fixed, 2 faster.*newer release to an older")
    )
    assert page.url.endswith(f"?a={NEW}&b={OLD}")


def test_scatter_between_two_stacks_is_no_slowdown(visit, tmp_path):
    results, ratios = Results(tmp_path), [0.6, 0.7, 0.8, 0.9, 1, 1.1, 1.3, 1.4, 1.6, 3]
    results.run(*(timed(1, f"c{each}") for each in ratios), env="old")
    results.run(*(timed(each, f"c{each}") for each in ratios), env="newest")
    results.build()
    page = visit("index.html")
    page.goto(f"{results.out.as_uri()}/compare.html?a={OLD}&b={NEW}")
    expect(page.locator("#summary")).to_contain_text("but 2 got slower")


def test_the_chart_draws_its_line_band_and_step(visit):
    page = visit(f"cases/norm.html#{NEW}.reported.cpu-native")
    expect(page.locator("#steps")).to_contain_text("2.00\u00d7 slower from")
    found = page.locator("#chart canvas").evaluate("""canvas => {
        const {data} = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
        const found = {line: 0, band: 0, step: 0};
        for (let at = 0; at < data.length; at += 4) {
            if (data[at + 2] > data[at] + 120) found[data[at + 3] > 200 ? "line" : "band"]++;
            if (data[at] > data[at + 2] + 120) found.step++;
        }
        return found;
    }""")
    assert min(found.values()) > 100
    expect(page.locator("#bars .bar")).to_have_count(2)


def test_every_link_leads_somewhere_and_hostile_text_is_text(visit, site):
    anchors, links, hostile = {}, set(), set()
    for path in site.rglob("*.html"):
        page = visit(path.relative_to(site).as_posix())
        found = page.evaluate("""({
            ids: [...document.querySelectorAll("[id]")].map(each => each.id),
            links: [...document.links].map(each => each.href),
            planted: document.querySelectorAll("img[src=x], [onerror], script:not([src])").length,
            text: document.body.textContent,
        })""")
        assert not found["planted"] and len(set(found["ids"])) == len(found["ids"])
        anchors[str(path)] = found["ids"]
        links.update(found["links"])
        hostile.update([path.parent.name, path.stem] if HOSTILE in found["text"] else [])
    assert hostile >= {"index", "matrix", "compare", "changes", "stacks", "cases"}
    for link in map(urlsplit, links - {REPORT}):
        path = unquote(link.path)
        assert link.scheme == "file" and path.startswith(str(site)) and os.path.isfile(path), link
        assert not link.fragment or link.fragment in anchors[path], link


def test_pages_fit_a_phone_in_dark_mode(visit):
    page = visit("index.html")
    page.set_viewport_size({"width": 360, "height": 740})
    page.emulate_media(color_scheme="dark")
    for name in PAGES:
        visit(f"{name}.html")
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, name
        expect(page.locator("body")).to_have_css("background-color", "rgb(15, 19, 25)")


def test_a_gpu_cells_page_shows_its_kernels_as_text(visit, tmp_path):
    results = Results(tmp_path)
    timing = Timing(0.01, device_s=0.002, kernels_s={HOSTILE: 0.002})
    results.run([cell(mode="cuda-native", timing=timing)])
    results.build()
    page = visit("index.html")
    page.goto(f"{results.out.as_uri()}/cases/conv.html")
    expect(page.locator("#chart")).to_contain_text("Kernels")
    expect(page.locator(".result")).to_contain_text(f"2 ms {HOSTILE}")


def test_a_stacks_compare_link_goes_from_old_to_new(visit):
    page = visit(f"stacks/{NEW}.html")
    page.get_by_role("link", name="Compare: from old to it").click()
    expect(page.locator("select[name=a]")).to_have_value(OLD)
    expect(page.locator("select[name=b]")).to_have_value(NEW)


def test_a_compare_address_with_an_unknown_stack_says_so(visit):
    page = visit(f"compare.html?a=gone&b={NEW}")
    expect(page.locator("main")).to_contain_text("gone")
    expect(page.locator("#sides table")).to_have_count(0)


def test_back_returns_to_the_result_that_was_open(visit):
    page = visit("cases/conv.html")
    first, *_, last = page.locator(".variant.shown .outcomes a[href^='#']").all()
    last.click()
    opened = page.locator(".result.shown").get_attribute("id")
    first.click()
    page.go_back()
    expect(page.locator(".result.shown")).to_have_id(opened)


def test_the_matrix_has_a_key_and_its_rows_have_the_screen_of_a_phone(visit):
    page = visit("matrix.html")
    page.set_viewport_size({"width": 375, "height": 700})
    expect(page.locator("ul.key")).to_contain_text("known")
    assert page.locator("#matrix thead").bounding_box()["height"] < 120


def test_a_chart_of_one_run_spans_that_day(visit, tmp_path):
    results = Results(tmp_path)
    results.run(timed(1e-3, disturbed=True))
    results.build()
    page = visit("index.html")
    page.goto((results.out / "cases/conv.html").as_uri())
    expect(page.locator("#steps")).to_contain_text("1 disturbed run")
    assert page.evaluate("chart.scales.x.max - chart.scales.x.min") < 86400
