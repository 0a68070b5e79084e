"""Finds a request's folder in the cache, or has it written. It appears only once it is complete."""

import fcntl
import hashlib
import json
import os
import shutil
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

from channel import InputError, report_progress
from data_files import list_files
from request import TASK, Request


def prepare(request: Request) -> Path:
    files = list_files(request.data, request.format)
    if request.output:
        folder = Path(request.output).resolve()
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise InputError(f"{request.output} exists, and is not an empty folder; name another")
        _write(request, files, folder, folder.with_name(f"{folder.name}.{os.getpid()}.partial"))
        return Path(request.output)
    folder = Path(request.cache) / _key(request, files)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = folder.with_suffix(".lock").open("w")
    except OSError as fault:
        raise InputError(f"cannot keep the data's tokens: {fault}; set DEEPSHARD_CACHE") from None
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not _is_whole(folder):
            shutil.rmtree(folder, ignore_errors=True)
            _write(request, files, folder, folder.with_suffix(".partial"))
    return folder


def _identity(file: Path) -> tuple[str, int, int, int]:
    # Unlike the time of modification, no program can set ctime back.
    status = file.stat()
    return str(file.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _key(request: Request, files: list[Path]) -> str:
    """Hashes everything that determines the folder's contents."""
    settings = asdict(request) | {"data": list(map(_identity, files)), "tokenizer": "", "cache": ""}
    digest = hashlib.sha256(json.dumps([settings, version("transformers"), version("tokenizers")]).encode())
    for file in sorted(Path(request.tokenizer).iterdir()) + sorted(Path(__file__).parent.glob("*.py")):
        digest.update(file.name.encode() + file.read_bytes())
    return digest.hexdigest()[:16]


def _is_whole(folder: Path) -> bool:
    try:
        sizes = json.loads((folder / "prepared.json").read_bytes())["bytes"]
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError, KeyError):
        return False


def _write(request: Request, files: list[Path], folder: Path, unfinished: Path) -> None:
    report_progress(TASK, 0, 1)
    from preparation import Preparation

    before = list(map(_identity, files))
    shutil.rmtree(unfinished, ignore_errors=True)
    unfinished.mkdir(parents=True)
    try:
        Preparation(request).write(files, unfinished)
        if list(map(_identity, files)) != before:
            raise InputError("the data has changed while it was being read; try again")
        unfinished.rename(folder)
        report_progress(TASK, 1, 1)
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)
