"""Files as people save them give the tokens of a clean file, or a message that names the cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random

import datasets
import pyarrow
import pyarrow.parquet
from support import BOS, END, PrepareCase, json_lines, said
from tokenizers import Tokenizer

PAIRS = [('Say "hi", please; now', "Hi,\nthere"), ("NA", "007"), ("2024-01-02", "café\t😀"), ("=1+1", " 2 ")]
RECORDS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
LINES = json_lines(RECORDS)


def table(delimiter=",", header=("prompt", "completion"), **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n", **options).writerows([header, *PAIRS])
    return text.getvalue()


def parquet(records):
    stream = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), stream, row_group_size=3)
    return stream.getvalue()


def zstd(text):
    return pyarrow.compress(text.encode(), "zstd", asbytes=True)


def as_saved(text):
    yield from (
        text,
        "\ufeff" + text,
        text.replace("\n", "\r\n"),
        text.replace("\n", "\r"),
        text.rstrip("\n"),
    )


class Files(PrepareCase):
    def setUp(self):
        super().setUp()
        self.clean = self.examples(self.write("clean.jsonl", LINES))
        self.assertEqual(len(self.clean), len(PAIRS))

    def expect_clean(self, name, contents):
        for content in contents:
            with self.subTest(name, content=content):
                self.assertEqual(self.examples(self.write(name, content)), self.clean)

    def test_json(self):
        self.expect_clean(
            "a.jsonl", [*as_saved(LINES), "\n" + LINES.replace("}\n", "}\n \n\n"), json.dumps(RECORDS)]
        )
        self.expect_clean("a.JSON", [*as_saved(json.dumps(RECORDS, indent=2)), LINES])

    def test_csv(self):
        plain = table()
        self.expect_clean("a.csv", [
            *as_saved(plain), table(";"), table("|"), table(quoting=csv.QUOTE_ALL), "sep=;\n" + table(";"),
            "\nMy data,\n" + plain, plain + ",\n\n", plain.replace("NA,", ",\n\nprompt,completion\nNA,"),
            table(header=(" Prompt", "COMPLETION ", "")), table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
        ])  # fmt: skip
        self.expect_clean("a.tsv", as_saved(table("\t")))

    def test_parquet_and_saved_data_sets(self):
        self.expect_clean(
            "a [1].parquet", [parquet(RECORDS), parquet([{"prompt": None, "completion": ""}, *RECORDS])]
        )
        self.expect_clean("b.parquet", [parquet([{"messages": said(*pair)} for pair in PAIRS])])
        datasets.disable_progress_bars()
        datasets.Dataset.from_list(RECORDS).save_to_disk(self.scratch / "saved")
        datasets.load_from_disk(self.scratch / "saved").map(lambda _: {"n": 1})  # which caches there
        self.assertEqual(self.examples(self.scratch / "saved"), self.clean)

    def test_parquet_adds_no_fields_to_a_tools_arguments(self):
        calls = [
            {"role": "assistant", "content": "", "tool_calls": [{"arguments": {key: 1}}]} for key in "ab"
        ]
        records = [{"messages": [*said("Go"), call]} for call in calls]
        template = "{% for m in messages %}{{ m.content }}{{ m.tool_calls }}<|im_end|>{% endfor %}"
        self.assertEqual(
            self.examples(self.write("a.parquet", parquet(records)), chat_template=template),
            self.examples(self.write("a.jsonl", json_lines(records)), chat_template=template),
        )

    def test_compressed(self):
        for ending, compress in ((".gz", gzip.compress), (".bz2", bz2.compress), (".xz", lzma.compress)):
            self.expect_clean("a.jsonl" + ending, [compress(LINES.encode())])
            self.expect_clean("a.csv" + ending, [compress(table().encode())])
        self.expect_clean("a.jsonl.zst", [zstd(LINES), zstd(LINES[:50]) + zstd(LINES[50:])])

    def test_several_files_and_folders(self):
        files = [
            self.write("d/1.jsonl", json_lines(RECORDS[:1])),
            self.write("d/more/2.parquet", parquet(RECORDS[1:])),
        ]
        self.write("d/README.md", "About the data")
        self.write("d/.DS_Store", "")
        for names in (files, [self.scratch / "d"], [self.scratch / "d/*.jsonl", self.scratch / "d/more"]):
            self.assertEqual(self.examples(*names), self.clean)
        with self.refused("named twice"):
            self.examples(self.scratch / "d", files[0])
        self.write("d/notes.docx", "")
        with self.refused("format of .*notes.docx"):
            self.examples(self.scratch / "d")
        for name in ("train", "test"):
            self.write(f"splits/{name}.jsonl", LINES)
        with self.refused("held-out data, such as .*test.jsonl"):
            self.examples(self.scratch / "splits")

    def test_a_fault_is_named_with_its_place_and_leaves_nothing_behind(self):
        for name, content, message in [
            ("a.jsonl", LINES + '\n{"prompt": "a"\n' + LINES, "a.jsonl:6: the record is not JSON"),
            ("a.jsonl", LINES + '{"prompt": "a', "a.jsonl:5: the record is not JSON"),
            ("a.jsonl", LINES.encode() + b'{"text": "caf\xe9"}', "a.jsonl:5: .*'caf' is not UTF-8"),
            ("a.jsonl", LINES.encode("utf-16"), "UTF-16"),
            ("a.jsonl", '{"a":' * 100_000, "nested too deeply"),
            ("a.jsonl", "\n", "no examples"),
            ("a.jsonl", "version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
            ("a.json", json.dumps([*RECORDS, {"title": "x"}], indent=1), r'a.json:18: .*\["title"\]'),
            ("a.json", json.dumps(RECORDS)[:-1], "incomplete"),
            ("a.csv", table() + "a,b,c\n", "a.csv:7: the row has 3 cells"),
            ("a.csv", table() + 'a,"b\n', "a.csv:7: the row is not CSV"),
            ("a.csv", table() + "a,\n", "a.csv:7: .* is empty"),
            ("a.csv", table(header=("x", "y")), "no header with known columns"),
            ("a.csv", table(header=("text", "Text")), "a column twice"),
            ("a.parquet", parquet([*RECORDS, {"prompt": "a"}]), "a.parquet, row 5"),
            ("a.parquet", parquet(RECORDS)[:-9], "cannot read .*a.parquet"),
            ("a.jsonl.gz", gzip.compress(LINES.encode())[:-9], "cannot read"),
            ("a.jsonl.zst", zstd(LINES)[:-9], "cannot read"),
            ("a.txt", LINES, "looks like JSON"),
        ]:
            with self.subTest(message), self.refused(message):
                self.prepare(self.write(name, content))
        self.assertEqual(sum(entry.is_dir() for entry in (self.scratch / "cache").iterdir()), 1)

    def test_long_files_are_read_in_pieces_with_the_tokens_of_the_whole(self):
        draw = random.Random(0)
        tokenizer = Tokenizer.from_file(str(self.model / "tokenizer.json"))
        words = ["the", " the", " fox", "\n", "\n\n", "  ", "é", "😀", "'s", "12"]
        for choices in (words, [word for word in words if " " not in word]):
            text = "".join(draw.choices(choices, k=90_000)) + "\n"
            expected = tokenizer.encode(text).ids + [END]
            for saved in (text, "\ufeff" + text.replace("\n", "\r\n")):
                self.assertEqual(
                    self.examples(self.write("a.txt", saved)), [(expected, [-100, *expected[1:]])]
                )
        texts = ["".join(draw.choices(words, k=draw.choice([1, 50, 3000]))) + "x" for _ in range(400)]
        found = self.examples(
            self.write("a.json", json.dumps([{"body": text} for text in texts])), text_field="body"
        )
        self.assertEqual(
            [ids for ids, _ in found], [each.ids + [END] for each in tokenizer.encode_batch(texts)]
        )
        self.assertEqual(found[0][0][0], BOS)

    def test_a_byte_without_a_token_is_dropped_only_on_request(self):
        described = json.loads((self.model / "tokenizer.json").read_text())
        described["model"]["vocab"]["~~~"] = described["model"]["vocab"].pop("~")
        (self.model / "tokenizer.json").write_text(json.dumps(described))
        with self.refused("a.jsonl:1: the tokenizer has no token for the byte 0x7E"):
            self.prepare(self.write("a.jsonl", '{"text": "a~"}'))
        self.assertEqual(len(self.examples(self.scratch / "a.jsonl", drop_unknown_bytes=True)[0][0]), 3)

    def test_the_cache_follows_the_data_the_template_and_damage(self):
        file = self.scratch / "clean.jsonl"
        folder = self.prepare(file)
        written = (folder / "tokens.npy").stat().st_mtime_ns
        self.assertEqual((self.prepare(file) / "tokens.npy").stat().st_mtime_ns, written)
        (folder / "labels.npy").write_bytes(b"cut")
        self.assertEqual(self.examples(file), self.clean)
        self.write("model/chat_template.jinja", "x" + (self.model / "chat_template.jinja").read_text())
        changed = self.examples(file)
        self.assertNotEqual(changed, self.clean)
        self.write("clean.jsonl", LINES.replace("007", "008"))
        self.assertNotEqual(self.examples(file), changed)
