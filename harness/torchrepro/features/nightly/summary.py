"""How a night reads in a terminal, or in cron's mail."""

from collections.abc import Iterator, Sequence

from torchrepro.features.fuzz.report import extent
from torchrepro.model import text
from torchrepro.model.changes.nights import Fuzzing, JobReport, JobStatus

_MOST_FINDINGS = 20
_STATUS_WORDS = {
    JobStatus.UNBUILT: "did not build",
    JobStatus.STOPPED: "stopped",
    JobStatus.STARTED: "running",
}


def lines(reports: Sequence[JobReport]) -> list[str]:
    heads = text.table([[each.environment, each.place, _headline(each)] for each in reports])
    return [
        line
        for head, report in zip(heads, reports, strict=True)
        for line in (head, *(f"  {text.printable(each)}" for each in _details(report)))
    ]


def _headline(report: JobReport) -> str:
    flaky = sum(each.flaky for each in report.findings)
    real = len(report.findings) - flaky
    counts = {
        "flaky": flaky,
        "known but changed": len(report.known),
        "judged differently": len(report.rejudged),
        "still failing": report.still_failing,
        "fixed": report.fixed,
        "slower": report.slower,
    }
    words = [_STATUS_WORDS[report.status]] if report.status is not JobStatus.DONE else []
    fuzzed = len(report.fuzz.new) if report.fuzz else 0
    if real or not (words or fuzzed):
        words.append(text.counted(real, "new failure") if real else "nothing new broke")
    words += [text.counted(fuzzed, "new fuzz finding")] if fuzzed else []
    return ", ".join(words + [f"{number} {what}" for what, number in counts.items() if number])


def _details(report: JobReport) -> Iterator[str]:
    yield from (report.message or "").splitlines()
    if report.doubt and report.status is JobStatus.DONE:
        yield f"but {report.doubt}"
    for each in report.findings[:_MOST_FINDINGS]:
        yield f"{each.id.label}: {each.signature} ({each.reading})"
        if each.bisect:
            yield f"  bisect: {each.bisect}"
    if len(report.findings) > _MOST_FINDINGS:
        yield f"and {len(report.findings) - _MOST_FINDINGS} more"
    for why, others in (("known", report.known), ("judged differently", report.rejudged)):
        for each in others[:_MOST_FINDINGS]:
            yield f"{each.id.label}: {each.signature or 'pass'} ({why})"
    if report.remark:
        yield report.remark
    if report.fuzz:
        yield from _fuzzing(report.fuzz, f"fuzz/{report.id}")


def _fuzzing(fuzz: Fuzzing, folder: str) -> Iterator[str]:
    done, older = extent(fuzz.calls, fuzz.operators), len(fuzz.findings) - len(fuzz.new)
    done += f", {older} known or found before" if older else ""
    yield f"fuzz --seed {fuzz.seed}: {fuzz.problem or done}"
    new = [f"{each.headline}, when {each.trigger} ({folder}/{each.case})" for each in fuzz.new]
    yield from (f"  {line}" for line in text.at_most(_MOST_FINDINGS, new))
