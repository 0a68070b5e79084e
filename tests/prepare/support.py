import json
import shutil
import tempfile
import unittest
from pathlib import Path

import cache
import numpy
from channel import InputError
from request import Request
from tokenizers import Tokenizer

CHAT = Path(__file__).parent.parent / "pretrained/chat"
BOS, END = 0, 2


def said(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def json_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


class PrepareCase(unittest.TestCase):
    """Prepares data for the small chat model."""

    def setUp(self):
        self.scratch = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.model = Path(shutil.copytree(CHAT / "model", self.scratch / "model"))

    def write(self, name, content):
        path = self.scratch / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def prepare(self, *paths, **options):
        settings = {"vocabulary": 320, "end_tokens": [END], "stop_tokens": [END]} | options
        data = [str(path) for path in paths]
        return cache.prepare(
            Request(data, str(self.model), {}, cache=str(self.scratch / "cache"), **settings)
        )

    def examples(self, *paths, **options):
        """Returns each example's ids and labels."""
        folder = self.prepare(*paths, **options)
        tokens, labels, offsets = (numpy.load(folder / f"{n}.npy") for n in ("tokens", "labels", "offsets"))
        return [(tokens[a:b].tolist(), labels[a:b].tolist()) for a, b in zip(offsets, offsets[1:])]

    def marked(self, *records, **options):
        """Returns each record's text, with its trained tokens in [ ]."""
        tokenizer = Tokenizer.from_file(str(self.model / "tokenizer.json"))
        texts = []
        for ids, labels in self.examples(self.write("records.jsonl", json_lines(records)), **options):
            self.assertTrue(all(label in (-100, token) for token, label in zip(ids, labels)))
            edges = [i for i in range(1, len(ids)) if (labels[i] < 0) != (labels[i - 1] < 0)]
            parts = [tokenizer.decode(ids[a:b], False) for a, b in zip([0, *edges], [*edges, len(ids)])]
            texts.append("".join(f"[{part}]" if index % 2 else part for index, part in enumerate(parts)))
        return texts

    def refused(self, pattern):
        return self.assertRaisesRegex(InputError, pattern)
