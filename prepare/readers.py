"""Reads the records of a file one at a time, each with the number of its line or row."""

import bz2
import csv
import glob
import gzip
import io
import itertools
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from channel import InputError

LONGEST_RECORD = 256 << 20  # in characters
Records = Iterator[tuple[int, object]]
IsColumn = Callable[[str], bool]


@dataclass
class TextPiece:
    """A part of a text file. Its tokens are those of `text` that start from `begin` and before `end`.

    The text around them is there so that they come out as they would in the whole file.
    """

    text: str
    begin: int
    end: int
    is_first: bool
    is_last: bool


class Reader:
    def __init__(self, file: Path, its_format: str, is_column: IsColumn) -> None:
        self.file = file
        self.format = its_format
        self.is_column = is_column
        self.bytes_read: Callable[[], float] = lambda: 0

    def place(self, number: int) -> str:
        is_table = self.format in ("parquet", "arrow")
        return f"{self.file}, row {number}" if is_table else f"{self.file}:{number}"

    def __iter__(self) -> Records:
        try:
            if self.format in ("parquet", "arrow"):
                yield from self._table()
                return
            with self.file.open("rb") as raw:
                self.bytes_read = raw.tell
                # Bytes that are not UTF-8 are reported with the record that has them.
                text = io.TextIOWrapper(self._decompressed(raw), "utf-8-sig", "surrogateescape")
                yield from {"json": self._json, "csv": self._csv, "text": self._text}[self.format](text)
        except (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError) as fault:
            raise InputError(f"cannot read {self.file} as {self.format}: {fault}") from None

    def _decompressed(self, raw: IO[bytes]) -> io.BufferedReader:
        import pyarrow

        openers: dict[str, Callable[[Any], Any]] = {
            ".gz": gzip.open,
            ".bz2": bz2.open,
            ".xz": lzma.open,
            ".zst": lambda stream: pyarrow.CompressedInputStream(stream, "zstd"),
        }
        stream = io.BufferedReader(openers.get(self.file.suffix.lower(), lambda plain: plain)(raw))
        start = stream.peek(256)[:256]
        if start.startswith(b"version https://git-lfs"):
            raise InputError(f"{self.file} is a Git LFS pointer; fetch the real file")
        if b"\0" in start:
            raise InputError(
                f"{self.file} is not UTF-8 text, but UTF-16 or binary data; save it as UTF-8, or if it is "
                "compressed, give it the right ending"
            )
        return stream

    def _table(self) -> Records:
        import datasets
        import pyarrow.parquet

        if self.format == "arrow":
            rows = datasets.Dataset.from_file(str(self.file))
            count = len(rows)
        else:
            count = pyarrow.parquet.read_metadata(self.file).num_rows
            name = glob.escape(str(self.file.absolute()))
            rows = datasets.IterableDataset.from_parquet(name, batch_size=256) if count else []
        number = 0
        self.bytes_read = lambda: self.file.stat().st_size * number / max(1, count)
        for row in rows:
            number += 1
            if any(value not in (None, "") for value in row.values()):
                yield number, _without_absent_fields(row, rows.features)

    def _json(self, stream: IO[str]) -> Records:
        """Reads JSON Lines, an array of records, or any sequence of the two."""
        decode = json.JSONDecoder().raw_decode
        gap = re.compile(r"[\s,\ufeff]*")
        text, at, line, ended, in_array = "", 0, 1, False, False
        while True:
            start = gap.match(text, at).end()  # type: ignore[union-attr]
            line += text.count("\n", at, start)
            at = start
            if at < len(text) and text[at] == "[]"[in_array]:
                in_array = not in_array
                at += 1
                continue
            if at == len(text) and ended:
                break
            try:
                record, end = decode(text, at)
            except RecursionError:
                raise InputError(f"{self.place(line)}: the record is nested too deeply") from None
            except json.JSONDecodeError as fault:
                is_cut_off = fault.pos > len(text) - 16 or fault.msg.startswith("Unterminated")
                if ended or not is_cut_off:
                    raise InputError(
                        f"{self.place(line)}: the record is not JSON: {fault.msg.removesuffix(' at')} at "
                        f"{text[fault.pos : fault.pos + 30]!r}"
                    ) from None
                if len(text) - at > LONGEST_RECORD:
                    raise InputError(f"{self.place(line)}: the record is longer than 256 MiB") from None
                more = stream.read(max(1 << 20, len(text) - at))
                text, at, ended = text[at:] + more, 0, not more
                continue
            yield line, record
            line += text.count("\n", at, end)
            at = end
        if in_array:
            raise InputError(f"{self.place(line)}: the file ends inside an array, so it is incomplete")

    def _csv(self, stream: IO[str]) -> Records:
        csv.field_size_limit(LONGEST_RECORD)
        header_line, separator, header = self._csv_header(stream)
        delimiter = separator[0]
        rows = csv.reader(stream, delimiter=delimiter, skipinitialspace=separator != delimiter, strict=True)
        while True:
            line = header_line + rows.line_num + 1
            try:
                row = next(rows, None)
            except csv.Error as fault:
                raise InputError(
                    f'{self.place(line)}: the row is not CSV: {fault}; put a cell that has a " in quotes, '
                    "and double that character"
                ) from None
            if row is None:
                return
            if not "".join(row).strip() or [cell.strip() for cell in row] == header:
                continue
            if len(row) < len(header) or "".join(row[len(header) :]).strip():
                raise InputError(
                    f"{self.place(line)}: the row has {len(row)} cells, but the header has {len(header)}; "
                    f"put a cell that has a {delimiter!r} or a line break in quotes"
                )
            yield line, dict(zip(header, row))

    def _csv_header(self, stream: IO[str]) -> tuple[int, str, list[str]]:
        """Finds the first line that names a known column, and the separator with any space after it."""
        first = ""
        delimiters = "\t,;|" if ".tsv" in self.file.name.lower() else ",;\t|"
        for number, line in enumerate(itertools.islice(iter(lambda: stream.readline(1 << 16), ""), 20), 1):
            first = first or line.strip()
            for delimiter in delimiters:
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
                header = [cell.strip() for cell in cells]
                while header and not header[-1]:
                    header.pop()
                known = [name.lower() for name in header if self.is_column(name)]
                if len(set(known)) < len(known):
                    raise InputError(f"{self.place(number)}: the header names a column twice")
                if known:
                    return number, delimiter + " " * (delimiter + " " in line.strip()), header
        raise InputError(
            f"{self.place(1)}: there is no header with known columns, such as prompt and completion, or "
            f"text; the file starts with {first[:80]!r}. Rename the columns, or name one with --text-field"
        )

    def _text(self, stream: IO[str]) -> Records:
        size, margin = 1 << 16, 1 << 10
        text, begin, line, is_first = "", 0, 1, True
        while True:
            text += stream.read(begin + size + margin - len(text))
            is_last = len(text) < begin + size + margin
            # The start of a word is the start of a token, whatever comes much earlier or later.
            space = text.rfind(" ", begin + size // 2, begin + size)
            end = len(text) if is_last else space if space > 0 else begin + size
            if text.strip() or not is_first:
                yield line, TextPiece(text, begin, end, is_first, is_last)
            elif not is_last:
                raise InputError(f"{self.place(1)}: the file starts with {size} blank characters")
            if is_last:
                return
            line += text.count("\n", begin, end)
            text, begin, is_first = text[end - margin :], margin, False


def _without_absent_fields(value: Any, feature: Any) -> Any:
    """Arrow gives each object of a column, such as a tool's arguments, the fields that any of them has."""
    if isinstance(value, dict) and isinstance(feature, dict):
        return {k: _without_absent_fields(v, feature[k]) for k, v in value.items() if v is not None}
    if isinstance(value, list) and hasattr(feature, "feature"):
        return [_without_absent_fields(item, feature.feature) for item in value]
    return value
