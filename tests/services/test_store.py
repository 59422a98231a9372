import gzip
import json
import resource
import shutil
import signal
from pathlib import Path

import pytest

from support import SAMPLES, STACK, cell
from torchrepro.model.cells.records import Absence
from torchrepro.model.errors import UserError
from torchrepro.services.history import archive, store
from torchrepro.shared.codec import encode
from torchrepro.shared.messages.outcomes import Fault, FaultKind

SAMPLE = SAMPLES / "run-1.jsonl"


def test_the_format_1_sample_opens_whole():
    header, *cells, end = map(json.loads, SAMPLE.read_text().splitlines())
    run = store.read_run(SAMPLE)
    assert (run.header.id, run.finished) == (header["id"], end["finished"])
    for read, stored in zip(run.cells, cells, strict=True):
        again = {"kind": "cell", **encode(read)}
        assert (stored.pop("timing") or {}).items() <= (again["timing"] or {}).items()
        for error, read_error in zip(stored.pop("errors"), again["errors"], strict=True):
            assert error.items() <= read_error.items()
        assert stored.items() <= again.items()


def test_what_the_first_judges_records_lack_is_filled_in(tmp_path):
    named = {"kind": "cell", "case": "conv", "variant": "reported", "mode": "cuda-native"}
    records = [
        {**named, "outcome": "wrong", "signature": "y off by 1e-2; grad_x has NaN"},
        {**named, "outcome": "wrong", "signature": "AssertionError: y has NaN"},
        {**named, "outcome": "skip", "message": "no GPU"},
        {**named, "outcome": "skip", "message": "runs only on cpu"},
        {**named, "outcome": "skip", "message": "runs only on Tuesdays", "absence": None},
    ]
    header = SAMPLE.read_text().partition("\n")[0]
    (tmp_path / "old.jsonl").write_text("\n".join([header, *map(json.dumps, records)]))
    run = store.read_run(tmp_path / "old.jsonl")
    assert run.header.judge == store.read_header(tmp_path / "old.jsonl").judge == 1
    assert [each.faults for each in run.cells[:2]] == [
        (Fault("y", FaultKind.OFF, -2), Fault("grad_x", FaultKind.NAN)),
        (),
    ]
    assert [each.absence for each in run.cells[2:]] == [Absence.NO_GPU, Absence.OTHER_DEVICE, None]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_run_opens_as_windows_saves_it(tmp_path, encoding):
    path, whole = tmp_path / "saved.jsonl", store.read_run(SAMPLE)
    path.write_text(f"\n{SAMPLE.read_text()}", encoding, newline="\r\n")
    assert (store.read_run(path), store.read_header(path)) == (whole, whole.header)


def test_a_run_cut_anywhere_keeps_its_whole_cells(tmp_path):
    data, whole = SAMPLE.read_bytes(), store.read_run(SAMPLE)
    for length in range(data.index(b"\n"), len(data) - 2, 211):
        (tmp_path / "cut.jsonl").write_bytes(data[:length])
        run = store.read_run(tmp_path / "cut.jsonl")
        assert run.finished is None
        assert len(run.cells) >= data[:length].count(b"\n") - 1
        assert run.cells == whole.cells[: len(run.cells)]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda s: s.replace('"format": 1', '"format": 2'), "format 2 is newer"),
        (lambda s: s.replace('"outcome": "pass"', '"outcome": "fine"'), r"line \d+: outcome"),
        (lambda s: s.replace('"mode"', "mode", 1), "line 2 is not a JSON record"),
        (lambda s: s + s, "a second run"),
        (lambda s: s.partition("\n")[2], "not the start"),
        (lambda s: "[" * 100_000 + "\n", "line 1"),
        (lambda s: "", "empty"),
    ],
)
def test_a_damaged_file_is_named_with_its_cause(tmp_path, damage, message):
    (tmp_path / "bad.jsonl").write_text(damage(SAMPLE.read_text()))
    with pytest.raises(UserError, match=f"bad.jsonl: .*{message}"):
        store.read_run(tmp_path / "bad.jsonl")


def test_a_run_is_found_by_file_prefix_or_age(tmp_path):
    for name, day in (("aab", 2), ("abc", 1)):
        store.RunWriter(tmp_path, store.Header(name, f"2026-01-0{day}T00:00:00Z", STACK))
    (tmp_path / "published").mkdir()
    shutil.copy(SAMPLE, tmp_path / "published")
    names = ["latest", "latest~1", "ab", str(tmp_path / "aab.jsonl")]
    assert [store.find_run(name, tmp_path).header.id for name in names] == [
        "aab",
        "abc",
        "abc",
        "aab",
    ]
    for name, message in (
        ("a", "2 runs: aab, abc"),
        ("zzz", "unknown run"),
        ("latest~2", "holds 2"),
    ):
        with pytest.raises(UserError, match=message):
            store.find_run(name, tmp_path)


def test_a_packed_run_is_read_wherever_a_plain_one_is(tmp_path):
    run, packed = store.read_run(SAMPLE), tmp_path / "run-1.jsonl.gz"
    packed.write_bytes(gzip.compress(SAMPLE.read_bytes()))
    for name in ("latest", "run-1", "run", str(packed), str(tmp_path / SAMPLE.name)):
        assert store.find_run(name, tmp_path) == run
    assert [each.header for each in archive.read([tmp_path]).runs] == [run.header]

    packed.write_bytes(packed.read_bytes()[:-20])
    with pytest.raises(UserError, match=r"run-1\.jsonl\.gz: cannot be unpacked"):
        store.find_run("latest", tmp_path)
    assert [each.path for each in archive.read([tmp_path]).damaged] == [packed]
    shutil.copy(SAMPLE, tmp_path)
    assert store.find_run("latest", tmp_path) == run


def test_cells_outlast_a_disk_that_fills(tmp_path):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    writer = store.RunWriter(tmp_path, store.new_header(STACK))
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, before[1]))
    try:
        for number in range(20):
            writer.add(cell(f"case{number}"))
        writer.end()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)
    assert 0 < len(store.read_run(writer.path).cells) < 20
    writer.rescue()
    assert len(store.read_run(writer.path).cells) == 20


def test_a_run_that_stays_unwritable_is_saved_elsewhere(tmp_path):
    header = store.new_header(STACK)
    (tmp_path / f"{header.id}.jsonl").symlink_to("/dev/full")
    writer = store.RunWriter(tmp_path, header)
    writer.add(cell())
    with pytest.raises(UserError, match=r"No space left.*saved as") as caught:
        writer.rescue()
    copy = Path(str(caught.value).partition("saved as ")[2])
    assert store.read_run(copy).cells == (cell(),)
    shutil.rmtree(copy.parent)
