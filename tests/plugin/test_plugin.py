"""Cases behave as any pytest suite does."""

import json
import os
import re
import signal
import xml.etree.ElementTree as ET

import pytest

from support import is_gone, step_case, wait_for

QUICK = ("--repro-mode=cpu-native", "--repro-no-timing")
MIXED = (
    step_case("pass", "good", "family='conv'")
    + step_case("y = y * 2", "bad")
    + step_case("return {}", "empty")
)


def test_a_run_reaches_the_table_junit_benchmarks_and_results(project):
    project.case(MIXED + step_case("if make.mode == 'cpu-onednn': y = -y", "half"))
    project.write("test_plain.py", "import sys\ndef test_it(): assert 'torch' not in sys.modules")
    files = ("--junitxml=junit.xml", "--benchmark-json=timings.json", "--benchmark-save=first")
    result = project.pytest(
        "-n", "2", *files, env={"CUDA_VISIBLE_DEVICES": "", "TORCHREPRO_SESSION": None}
    )
    assert result.status == 1
    assert "3 failed, 4 passed, 12 skipped, 2 errors" in result.out
    assert "no GPU: the CUDA modes were skipped (12 cells)" in result.out
    assert "passes   cpu-native" in result.out
    ending = result.out.partition(" torchrepro ==")[2]
    assert "new failures: 3 cells of 2 cases" in ending and len(ending.splitlines()) <= 25
    assert "FAILED" not in ending and "Name (time in" not in result.out
    assert "again    pytest 'case_mine.py::half[reported-cpu-onednn]'" in result.out
    suite = ET.parse(project.path / "junit.xml").find("testsuite")
    assert (suite.get("failures"), suite.get("errors")) == ("3", "2")
    assert "y off by 1e0" in suite.find("testcase/failure").text
    benchmarks = json.loads((project.path / "timings.json").read_text())["benchmarks"]
    (run,) = project.runs()
    medians = {
        cell.label: cell.timing.median_s for cell in run.cells if cell.outcome.value == "pass"
    }
    assert {b["name"]: b["stats"]["median"] for b in benchmarks} == pytest.approx(medians, rel=1e-3)
    assert (len(run.cells), bool(run.finished)) == (20, True)
    compared = project.pytest(
        "-k", "good", "--repro-mode=cpu", "--benchmark-compare", "--benchmark-only"
    )
    assert "good[reported-cpu-native] (0001_first)" in compared.out
    assert "good[reported-cpu-native] (NOW)" in compared.out


def test_verbose_gives_the_table_and_enable_overrides_disable(project):
    project.case(step_case("pass"))
    project.write("test_own.py", "def test_own(benchmark): benchmark.pedantic(int)")
    result = project.pytest("-v", QUICK[0], "--benchmark-disable", "--benchmark-enable")
    assert re.search(r"^planted\[reported\] +pass [\d.]+ .s$", result.out, re.MULTILINE)
    benchmarks = result.out.partition("Name (time in")[2].partition("Legend")[0]
    assert ("test_own" in benchmarks, "planted" in benchmarks) == (True, False)
    project.pytest(QUICK[0], "--benchmark-disable")
    assert project.runs()[-1].cells[0].timing is None


def test_collecting_lists_every_mode_and_records_nothing(project):
    project.case(step_case("pass", options="variants={'a': {}, 'b': {}}"))
    listed = project.pytest("--collect-only", "-q").out.splitlines()
    assert listed[0] == "case_mine.py::planted[a-cpu-native]"
    assert listed[9] == "case_mine.py::planted[b-cuda-cudnn-benchmark]"
    assert not (project.path / "results").exists()


def test_workers_take_long_cells_early_and_timed_ones_last(project):
    controlled = "variants={'a': {}, 'b': {}}, control=Control('b', 1000)"
    long = "variants={f'v{n}': {} for n in range(6)}, heavy=True"
    quick = "variants={f'v{n}': {} for n in range(6)}"
    cases = {"timed": controlled, "quick": quick, "long": long}
    project.case("".join(step_case("pass", name, options) for name, options in cases.items()))
    for workers in ("0", "1"):
        assert project.pytest("-n", workers, "--repro-all", *QUICK).status == 0
    serial, parallel = ([cell.label for cell in run.cells] for run in project.runs())
    assert sorted(serial) == sorted(parallel)
    assert serial[0] == parallel[-1] == "timed[a-cpu-native]"
    places = {
        name: sum(at for at, label in enumerate(parallel) if label.startswith(name))
        for name in cases
    }
    assert places["long"] < places["quick"]


def test_selection_by_marker_id_last_failure_and_first_failure(project):
    project.case(MIXED)
    for words, cases in [
        (["-m", "conv", "--strict-markers"], ["good"]),
        (["case_mine.py::bad[reported-cpu-native]"], ["bad"]),
        (["--lf"], ["bad"]),
        (["-x"], ["good", "bad"]),
    ]:
        project.pytest(*QUICK, *words)
        assert [cell.case for cell in project.runs()[-1].cells] == cases
    assert project.runs()[-1].finished is None


def test_heavy_cells_run_only_on_request(project):
    project.case(step_case("pass", "light") + step_case("pass", "big", "heavy=True"))
    assert "left out: 1 cell over 8 GiB or 10 s; --repro-all" in project.pytest(*QUICK, "-n1").out
    assert list(project.outcomes()) == ["light[reported-cpu-native]"]
    for request in (["--repro-all"], ["-m", "heavy"], ["case_mine.py"]):
        project.pytest(*QUICK, *request)
        assert "big[reported-cpu-native]" in project.outcomes()


def test_only_compiled_cases_have_compile_cells_unasked(project):
    project.case(step_case("pass", "plain") + step_case("pass", "fused", "compiled=True"))

    def compile_cells(*words):
        listed = project.pytest("--collect-only", "-q", *words).out
        return re.findall(r"::(\w+)\[reported-(\w+)-compile\]", listed)

    assert compile_cells() == [("fused", "cpu"), ("fused", "cuda")]
    assert compile_cells("-m", "not compile") == []
    assert compile_cells("--repro-all", "--repro-mode=cpu-native,cpu-onednn") == []
    assert compile_cells("--repro-all") == [("fused", "cpu"), ("fused", "cuda")]
    assert compile_cells("-m", "compile and cpu") == [("fused", "cpu")]
    assert compile_cells("case_mine.py", "--repro-mode=cpu") == [("fused", "cpu")]
    assert len(compile_cells("--repro-mode=compile")) == 4


def test_with_no_compiler_one_line_says_what_to_install(project):
    fused = "run = make.compile(lambda x: x.sin() * 2)"
    cases = [step_case("run(x)", f"fused{n}", "compiled=True", fused) for n in range(3)]
    project.case("".join(cases))
    env = {"CXX": "/no/such/compiler", "TORCHREPRO_SESSION": None}
    result = project.pytest("--repro-mode=cpu", "--repro-no-timing", env=env)
    said = [line.strip() for line in result.out.splitlines() if "g++" in line]
    assert said == ["3 cases: needs a C++ compiler: install g++, or name one in CXX"]
    assert (result.status, "6 passed, 3 skipped" in result.out) == (0, True)


@pytest.mark.long
def test_a_long_run_says_how_much_is_left(project):
    project.case("".join(step_case("time.sleep(1.1)", f"slow{n}") for n in range(30)))
    said = re.search(
        r"^(\d+) cells in 0:2\d; about 0:(\d+) left$", project.pytest(*QUICK).out, re.M
    )
    assert int(said[2]) == pytest.approx(20 / int(said[1]) * (30 - int(said[1])), rel=0.2, abs=1)


def test_known_failures_are_xfails_and_only_with_their_signature(project):
    project.case(MIXED.replace("return {}", "y = y * float('nan')"))
    entry = '[[known]]\ncase = "{}"\nsignature = "y off by 1e0"\n'
    project.write("expectations.toml", "".join(map(entry.format, ["good", "bad", "empty"])))
    result = project.pytest(*QUICK)
    assert "1 failed, 1 passed, 1 xfailed" in result.out
    assert "fixed, though known to fail: good[reported] in cpu-native" in result.out
    assert "known to fail in another way: y off by 1e0" in result.out
    assert list(project.outcomes().values()) == ["pass", "wrong", "wrong"]
    assert "2 failed, 1 passed" in project.pytest(*QUICK, "--repro-strict").out


def test_a_broken_file_fails_alone(project):
    project.case(step_case("pass"))
    project.case("def (", "case_syntax.py")
    project.case("import not_installed", "case_import.py")
    project.case("os.abort()", "case_crash.py")
    project.case(step_case("pass", options="varaints={}"), "case_misspelt.py")
    project.case("def undecorated(make): pass", "case_none.py")
    result = project.pytest(*QUICK)
    assert "1 passed, 5 errors" in result.out
    for words in [
        "case_syntax.py does not load: SyntaxError",
        "No module named 'not_installed'",
        "case_crash.py does not load: killed by SIGABRT",
        "did you mean 'variants'?",
        "case_none.py holds no function decorated",
    ]:
        assert words in result.out
    assert "Traceback" not in result.text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--repro-mode=cpu-nativ", "-n2"], "did you mean 'cpu-native'"),
        (
            ["--repro-results=case_mine.py/out", "case_mine.py::planted"],
            "results cannot be written",
        ),
        (["--repro-expectations=wrong.toml"], "unknown key 'signatur'; did you mean 'signature'"),
    ],
)
def test_bad_input_is_said_once_before_anything_runs(project, words, message):
    project.case(step_case("open('ran', 'w')"))
    project.write("wrong.toml", '[[known]]\ncase = "x"\nsignatur = "y"')
    result = project.pytest(*words)
    assert (result.status, result.text.count(message)) == (4, 1)
    assert "Traceback" not in result.text
    assert "not found" not in result.text
    assert not (project.path / "ran").exists()


def test_cases_of_one_name_are_told_apart_by_folder_and_import_their_neighbours(project):
    for folder in ("one", "two"):
        project.write(f"{folder}/neighbour.py", f"NAME = {folder!r}")
        body = f"import neighbour; assert neighbour.NAME == {folder!r}"
        project.case(step_case(body), f"{folder}/case_same.py")
    assert project.pytest(*QUICK).status == 0
    assert [cell.case for cell in project.runs()[0].cells] == ["one/planted", "two/planted"]


@pytest.mark.parametrize("workers", ["0", "1"])
def test_ctrl_c_keeps_the_finished_cells_and_leaves_no_process(project, workers):
    hangs_if_second = """
    open("begun", "a").write("%s ")
    if len(set(open("begun").read().split())) > 1:
        open("pid", "w").write(str(os.getpid())); time.sleep(600)
    """
    project.case("".join(step_case(hangs_if_second % name, name) for name in ("one", "two")))
    process = project.start("pytest", *QUICK, "-n", workers, start_new_session=True)
    record = project.path / "pid"
    pid = int(wait_for(lambda: record.exists() and record.read_text()))
    first = (project.path / "begun").read_text().split()[0]
    wait_for(lambda: any(f'"{first}"' in p.read_text() for p in project.path.glob("results/*")))
    os.killpg(process.pid, signal.SIGINT)
    result = project.finish(process)
    assert result.status == pytest.ExitCode.INTERRUPTED
    assert "(cut short)" in result.out
    assert project.outcomes() == {f"{first}[reported-cpu-native]": "pass"}
    wait_for(lambda: is_gone(pid))


def test_a_project_with_no_cases_is_left_alone(project):
    project.write("case_study.py", "raise SystemExit('not ours')")
    project.write(
        "test_plain.py",
        """
        import sys
        def test_it():
            assert not {"torch", "psutil", "torchrepro.plugin.suite"} & set(sys.modules)
        """,
    )
    outputs = [project.pytest("-q", *off).out for off in ([], ["-p", "no:torchrepro.plugin"])]
    assert "1 passed" in outputs[0]
    assert outputs[0].partition(" in ")[0] == outputs[1].partition(" in ")[0]
    assert not (project.path / "results").exists()
