"""The verbs, their options, and the transcripts in `transcripts/`.

In a transcript, `$ command` is followed by its output, and by `[exit N]` unless it ends with 0.
`[...]` stands for any text within a line, or for any lines when it is alone. Runs of spaces count
as one, blank lines are ignored, and a line that starts with `# ` is a comment.
"""

import re
import signal
import time

import pytest
from surface_support import HERE, missing

from torchrepro.cli import main

VERBS = [
    *("run", "list", "doctor", "compare", "accept", "bisect", "nightly", "dashboard"),
    *("capture", "shrink", "export", "env", "env list", "env build", "env prune"),
    *("check", "fuzz", "advisories"),
]


def options(help_text):
    """Each option of a help text, with `VALUE` or its choices if it takes a value."""
    for entry in re.findall(r"^  (-\S+(?: \S+)*)", help_text, re.MULTILINE):
        for form in entry.split(", "):
            name, *value = re.split("[ =]", form)
            if value and value[0].startswith("{"):
                yield from (f"{name} {choice}" for choice in value[0].strip("{}").split(","))
            else:
                yield f"{name} VALUE" if value and value[0].isupper() else name


def test_verbs_and_their_options(capsys, monkeypatch):
    found = []
    for verb in VERBS:
        # In the release, the verb's module hides the builtin `list` from a second call of `main`.
        monkeypatch.delattr("torchrepro.cli.list", raising=False)
        with pytest.raises(SystemExit, match=r"^0$"):
            main([*verb.split(), "--help"])
        found += [f"{verb} {each}" for each in options(capsys.readouterr().out)]
    assert missing("options", found) == []


def test_the_plugins_options(shell):
    found = options(shell.run("pytest --help"))
    assert missing("plugin_options", [each for each in found if "--repro-" in each]) == []


def test_an_interrupted_run_ends_with_130(shell):
    command = 'exec "$PYTHON" -m torchrepro run case_interrupt.py --mode cpu-native'
    with shell.start(command) as process:
        while process.poll() is None and not (shell.folder / "started").exists():
            time.sleep(0.02)
        process.send_signal(signal.SIGINT)
        output = process.communicate()[0]
    assert process.returncode == 130, output


def tidied(text):
    return [" ".join(line.split()) for line in text.splitlines() if line.strip()]


def matches(expected, output):
    pattern = ""
    for line in expected:
        if line == "[...]":
            pattern += r"(?:.*\n)*?"
        else:
            pattern += ".*".join(map(re.escape, line.split("[...]"))) + r"\n"
    return re.fullmatch(pattern, "".join(f"{line}\n" for line in tidied(output))) is not None


def commands(transcript):
    """Each command with its expected lines and exit status."""
    text = re.sub(r"^# .*", "", transcript, flags=re.MULTILINE)
    for block in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]:
        command, _, rest = block.partition("\n")
        lines = tidied(rest)
        if lines and (status := re.fullmatch(r"\[exit (\d+)\]", lines[-1])):
            yield command, lines[:-1], int(status[1])
        else:
            yield command, lines, 0


def transcripts():
    for path in sorted(HERE.glob("transcripts/**/*.txt")):
        marks = [pytest.mark.long] if path.parent.name == "long" else []
        yield pytest.param(path, id=path.stem, marks=marks)


@pytest.mark.parametrize("path", list(transcripts()))
def test_transcript(shell, path):
    steps = list(commands(path.read_text()))
    assert steps
    for command, expected, status in steps:
        output = shell.run(f"exec 2>&1; {command}", status)
        assert matches(expected, output), "\n".join([f"$ {command}", *expected, "but:", output])
