"""How a night reads in a terminal, or in cron's mail."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from torchrepro.model import text
from torchrepro.model.nights import Report, Status

_MOST_FINDINGS = 20
_STATUS_WORDS = {
    Status.UNBUILT: "did not build",
    Status.STOPPED: "stopped",
    Status.STARTED: "running",
}


def lines(reports: Sequence[Report]) -> list[str]:
    heads = text.table([[each.environment, each.place, _headline(each)] for each in reports])
    return [
        line
        for head, report in zip(heads, reports, strict=True)
        for line in (head, *(f"  {text.printable(each)}" for each in _details(report)))
    ]


def _headline(report: Report) -> str:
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
    words = [_STATUS_WORDS[report.status]] if report.status is not Status.DONE else []
    if real or not words:
        words.append(text.counted(real, "new failure") if real else "nothing new broke")
    return ", ".join(words + [f"{number} {what}" for what, number in counts.items() if number])


def _details(report: Report) -> Iterator[str]:
    yield from (report.message or "").splitlines()
    if report.doubt and report.status is Status.DONE:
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
