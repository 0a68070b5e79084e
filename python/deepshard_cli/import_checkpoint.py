"""`deepshard import`, which converts a checkpoint of DeepSpeed's."""

import argparse
import sys
from pathlib import Path

from .launch import detect_launch


def import_checkpoint(words: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "deepshard import", description="Convert a checkpoint that DeepSpeed wrote at ZeRO stage 1, 2 or 3"
    )
    parser.add_argument(
        "checkpoint", type=Path, help="the folder that was passed to save_checkpoint, or that of a tag in it"
    )
    parser.add_argument("output", type=Path, help="a new or empty folder, from which the run can resume")
    options = parser.parse_args(words)
    if detect_launch().size > 1:
        sys.exit("deepshard: error: import needs only one process; start it without a launcher")
    from deepshard import Error, _import

    try:
        print(*_import.import_checkpoint(options.checkpoint, options.output), sep="\n")
    except (Error, OSError) as error:
        sys.exit(f"deepshard: error: {error}")
