"""The link to the command, which is a line of JSON for each message.

The command writes {"do": NAME, ...} to stdin. The answer is any number of {"progress": ...}, and then one
{"result": ...}, {"error": ...}, or {"missing": ...} for a package that is not installed.
"""

import json
import os
from typing import TextIO

_output: TextIO | None = None


class InputError(Exception):
    """A fault in the user's files or flags. Its text is the whole message."""


def take_stdout() -> None:
    """Keeps stdout for the messages. Whatever a library prints goes to stderr."""
    global _output
    _output = os.fdopen(os.dup(1), "w", encoding="utf-8", errors="replace")
    os.dup2(2, 1)


def send(**message: object) -> None:
    if _output is not None:
        print(json.dumps(message, ensure_ascii=False), file=_output, flush=True)


def report_progress(task: str, done: float, total: float) -> None:
    send(progress=task, fraction=min(1.0, done / total) if total > 0 else 0.0)
