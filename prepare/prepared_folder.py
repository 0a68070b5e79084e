"""Writes the folder that docs/reference/prepared-data.md describes, a few examples at a time."""

import json
import os
from array import array
from pathlib import Path
from typing import Any

import numpy
from numpy.typing import NDArray

IGNORED = -100


class ArrayFile:
    """A one-dimensional .npy file that grows."""

    def __init__(self, path: Path, dtype: str) -> None:
        self.file = path.open("wb")
        self.dtype = dtype
        self.length = 0
        self._write_header()

    def _write_header(self) -> None:
        # NumPy leaves room in the header for the length to grow.
        header = {"descr": self.dtype, "fortran_order": False, "shape": (self.length,)}
        numpy.lib.format.write_array_header_1_0(self.file, header)

    def append(self, values: NDArray[Any]) -> None:
        self.file.write(values.astype(self.dtype).tobytes())
        self.length += len(values)

    def finish(self) -> int:
        """Returns the file's size."""
        size = self.file.tell()
        self.file.seek(0)
        self._write_header()
        self.file.flush()
        os.fsync(self.file.fileno())
        self.file.close()
        return size


class FolderWriter:
    def __init__(self, folder: Path, vocabulary: int) -> None:
        self.folder = folder
        self.arrays = {
            "tokens.npy": ArrayFile(folder / "tokens.npy", "<u2" if vocabulary <= 1 << 16 else "<u4"),
            "labels.npy": ArrayFile(folder / "labels.npy", "<i4"),
            "offsets.npy": ArrayFile(folder / "offsets.npy", "<i8"),
        }
        self.examples = self.trained_tokens = 0
        self.tokens = 0  # including those that wait for `flush`
        self.example_start = 0
        self.used = numpy.zeros(vocabulary, bool)
        self._ids = array("i")
        self._spans: list[tuple[int, int]] = []
        self._offsets = [0]

    def add(self, ids: "array[int]", spans: list[tuple[int, int]]) -> None:
        """Adds tokens to the current example. `spans` are those to train on."""
        at = len(self._ids)
        # Nothing predicts an example's first token.
        least = 1 if self.tokens == self.example_start else 0
        self._spans += [(at + max(first, least), at + end) for first, end in spans]
        self._ids += ids
        self.tokens += len(ids)

    def end_example(self) -> int:
        """Returns its length."""
        self.examples += 1
        self._offsets.append(self.tokens)
        length, self.example_start = self.tokens - self.example_start, self.tokens
        return length

    def flush(self) -> None:
        ids = numpy.array(self._ids, numpy.int32)
        labels = numpy.full_like(ids, IGNORED)
        for first, end in self._spans:
            labels[first:end] = ids[first:end]
        self.trained_tokens += int(numpy.count_nonzero(labels != IGNORED))
        self.used[ids] = True
        for file, values in zip(self.arrays.values(), (ids, labels, numpy.array(self._offsets))):
            file.append(values)
        self._ids, self._spans, self._offsets = array("i"), [], []

    def finish(self, description: dict[str, object]) -> None:
        counts = {"examples": self.examples, "tokens": self.tokens, "trained_tokens": self.trained_tokens}
        sizes = {name: file.finish() for name, file in self.arrays.items()}
        text = json.dumps(
            {"version": 1, **counts, **description, "bytes": sizes}, indent=1, ensure_ascii=False
        )
        (self.folder / "prepared.json").write_text(text + "\n", "utf-8", "replace")

    def close(self) -> None:
        for array_file in self.arrays.values():
            array_file.file.close()
