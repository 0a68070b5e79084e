"""Says which files --data names, and in which format each is."""

import glob
import re
from pathlib import Path

from channel import InputError

COMPRESSED = {".gz", ".bz2", ".xz", ".zst"}
FORMATS = {
    ".jsonl": "json", ".ndjson": "json", ".json": "json", ".csv": "csv", ".tsv": "csv",
    ".parquet": "parquet", ".arrow": "arrow", ".txt": "text", ".text": "text", ".md": "text",
}  # fmt: skip
# What accompanies a data set, and is not part of it.
COMPANION = re.compile(
    r"[._].*|(readme|license)(\..*)?|(dataset_infos?|dataset_dict|state)\.json|cache-.*\.arrow", re.I
)
HELD_OUT = re.compile(r"(?<![a-z])(test|val|valid|validation|eval|dev)(?![a-z])", re.I)


def format_of(file: Path, asked: str) -> str:
    if asked != "auto":
        return "json" if asked == "jsonl" else asked
    ending = (file.with_suffix("") if file.suffix.lower() in COMPRESSED else file).suffix.lower()
    if ending not in FORMATS:
        raise InputError(
            f"cannot tell the format of {file}; use one of the endings {' '.join(FORMATS)}, which "
            f"{' '.join(sorted(COMPRESSED))} may follow, or pass --data-format"
        )
    return FORMATS[ending]


def list_files(names: list[str], asked_format: str) -> list[Path]:
    files: list[Path] = []
    for name in names:
        path = Path(name)
        if path.is_dir():
            files += _files_in(path)
        elif path.is_file():
            files.append(path)
        elif matches := [Path(match) for match in sorted(glob.glob(name)) if Path(match).is_file()]:
            files += matches
        else:
            raise InputError(f"{name} is not a regular file" if path.exists() else f"{name} does not exist")
    seen: set[Path] = set()
    for file in files:
        format_of(file, asked_format)
        if file.resolve() in seen:
            raise InputError(f"{file} is named twice; name each file once")
        seen.add(file.resolve())
    return files


def _files_in(folder: Path) -> list[Path]:
    files = _walk(folder)
    if not files:
        raise InputError(f"the folder {folder} holds no data files")
    held_out = [file for file in files if HELD_OUT.search(str(file.relative_to(folder)))]
    if held_out and any("train" in str(file.relative_to(folder)).lower() for file in files):
        raise InputError(
            f"{folder} seems to hold both training data and held-out data, such as {held_out[0]}; "
            "name the files or the folders of one split"
        )
    return files


def _walk(folder: Path) -> list[Path]:
    entries = sorted(entry for entry in folder.iterdir() if not COMPANION.fullmatch(entry.name))
    return [file for entry in entries for file in (_walk(entry) if entry.is_dir() else [entry])]
