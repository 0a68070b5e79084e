"""Which tokens are trained. Labels such as F2 number the faults in docs/design/fine-tuning.md."""

import json
import random
from unittest import mock

from chat import ChatTemplate
from support import BOS, CHAT, END, PrepareCase, json_lines, said
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers


def turn(role, text):
    return f"<|im_start|>{role}\n{text}<|im_end|>\n"


def answer(text):
    return f"<|im_start|>assistant\n[{text}<|im_end|>]\n"


def template(content="{{ m.content }}", end="<|im_end|>\n"):
    return (
        "{% for m in messages %}<|im_start|>{{ m.role + '\\n' }}" + content + end + "{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


# It drops the thoughts of earlier turns, and gives the last turn an empty block if it has none.
THINKING = template(
    "{% if m.role == 'assistant' and not loop.last %}{{ m.content.split('</think>')[-1] }}"
    "{% elif m.role == 'assistant' and '</think>' not in m.content %}<think></think>{{ m.content }}"
    "{% else %}{{ m.content }}{% endif %}"
)
INSTRUCT = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content | trim }} [/INST]"
    "{% elif m.role == 'assistant' %}{{ ' ' + m.content | trim + ' ' + eos_token }}{% endif %}{% endfor %}"
)
TOOLS = template("{{ m.content }}{% for call in m.tool_calls %}{{ call | tojson }}{% endfor %}")


class Labels(PrepareCase):
    def test_only_the_answers_are_trained_with_the_token_that_ends_them(self):  # F1, F3 and F7
        expected = json.loads((CHAT / "expected.json").read_text())
        ids, labels = self.examples(CHAT / "train.jsonl")[0]
        self.assertEqual((ids, labels), (expected["probe"], expected["labels"]))
        self.assertEqual(ids.count(BOS), 1)
        self.assertIn(END, labels)

    def test_every_kind_of_record_gives_the_same_example(self):
        system = {"role": "system", "content": "S"}
        shared = [{"from": r, "value": v} for r, v in (("system", "S"), ("human", "Q\n\nC"), ("gpt", "4"))]
        parts = [{"type": "text", "text": "Q\n\n"}, {"type": "text", "text": "C"}]
        records = [
            {"messages": [system, *said("Q\n\nC", "4")], "text": "not this"},
            {"messages": json.dumps(said(parts, "4")), "system": "S"},
            {"conversations": shared},
            {"prompt": "Q\n\nC", "completion": 4, "system": "S"},
            {"prompt": [system, *said("Q\n\nC")], "completion": said("", "4")[1:]},
            {"Instruction": "Q", "input": "C", "output": "4", "system": "S", "text": "not this"},
            {"instruction": "Q", "context": "C", "response": "4", "system": "S", "messages": None},
        ]
        expected = "<s>" + turn("system", "S") + turn("user", "Q\n\nC") + answer("4")
        self.assertEqual(self.marked(*records), [expected] * len(records))

    def test_earlier_answers_are_trained_unless_they_are_context(self):
        first, last = "<s>" + turn("user", "a"), turn("user", "c") + answer("d")
        weighted = said("a", "b", "c", "d")
        weighted[1]["weight"] = 0
        self.assertEqual(
            self.marked(
                {"instruction": "c", "output": "d", "history": [["a", "b"]]},
                {"messages": weighted},
                {"messages": said("a", "b", "c", "d")},
            ),
            [first + turn("assistant", "b") + last] * 2 + [first + answer("b") + last],
        )

    def test_without_a_template_texts_and_completions_get_one_bos_and_one_end(self):  # F7
        records = [{"text": "a b"}, {"text": "<s>a b<|im_end|>"}, {"prompt": "Q:", "completion": " A"}]
        expected = ["<s>[a b<|im_end|>]", "<s>[a b<|im_end|>]", "<s>Q:[ A<|im_end|>]"]
        self.assertEqual(self.marked(*records, chat_template=""), expected)
        with self.refused("records.jsonl:1 is a conversation.*--chat-template"):
            self.marked({"messages": said("a", "b")}, chat_template="")

    def test_a_token_that_spans_the_boundary_is_kept_whole_and_trained(self):  # F8
        record = {"prompt": "sees th", "completion": "e fox"}
        self.assertEqual(self.marked(record, chat_template=""), ["<s>sees[ the fox<|im_end|>]"])

    def test_a_template_that_rewrites_turns_does_not_shift_the_labels(self):  # F8
        records = [
            {"messages": said("a", "<think>x</think>b", "b", last)} for last in ("<think>y</think>c", "c")
        ]
        start = turn("user", "a") + answer("b") + turn("user", "b")
        self.assertEqual(
            self.marked(*records, chat_template=THINKING),
            [start + answer("<think>y</think>c"), start + answer("<think></think>c")],
        )
        self.assertEqual(
            self.marked({"messages": said(" a ", " a\n", "a", "[/INST]")}, chat_template=INSTRUCT),
            ["<s>[INST] a [/INST][ a <|im_end|>][INST] a [/INST][ [/INST] <|im_end|>]"],
        )

    def test_reasoning_that_a_template_drops_is_counted_or_if_it_is_the_last_refused(self):  # F8
        chat = self.write("a.jsonl", json_lines([{"messages": said("a", "<think>x</think>b", "c", "d")}]))
        folder = self.prepare(chat, chat_template=THINKING)
        self.assertEqual(json.loads((folder / "prepared.json").read_text())["dropped_reasoning"], 1)
        forgetful = template("{{ m.content.split('</think>')[-1] }}")
        for answered in ({"content": "<think>why</think>b"}, {"content": "b", "reasoning_content": "why"}):
            record = {"messages": [*said("a"), {"role": "assistant"} | answered]}
            with self.refused("leaves out the reasoning of message 2"):
                self.marked(record, chat_template=forgetful)
        keeping = template("{{ m.reasoning_content }}{{ m.content }}")
        self.assertEqual(self.marked(record, chat_template=keeping), [turn("user", "a") + answer("whyb")])

    def test_a_role_token_that_swallows_the_answers_space_is_not_trained(self):  # F3
        described = json.loads((self.model / "tokenizer.json").read_text())
        next(t for t in described["added_tokens"] if t["content"] == "<|spare|>")["rstrip"] = True
        (self.model / "tokenizer.json").write_text(json.dumps(described))
        phi = "{% for m in messages %}<|spare|>\n{{ m.content }}<|im_end|>{% endfor %}"
        for reply in ("b", " b"):
            texts = self.marked({"messages": said("a", reply)}, chat_template=phi)
            self.assertEqual(texts, ["<|spare|>a<|im_end|><|spare|>[b<|im_end|>]"])

    def test_fields_are_used_or_named(self):
        skipped = {"role": "assistant", "content": "x", "train": False}
        records = [
            {"system_prompt": "S", "question": "a", "response": "b", "id": 1, "input": float("nan")},
            {"messages": [*said("a"), skipped, *said("c", "d")], "context": "C", "empty": ""},
        ]
        self.assertEqual(
            self.marked(*records, chat_template=template()),
            [
                turn("system", "S") + turn("user", "a") + answer("b"),
                turn("user", "a") + turn("assistant", "x") + turn("user", "c") + answer("d"),
            ],
        )
        description = json.loads((self.prepare(self.scratch / "records.jsonl") / "prepared.json").read_text())
        self.assertEqual(description["unused_fields"], ["context", "id"])
        for record, advice in (
            ({"data": records}, "save that list alone"),
            ({"prompt": {"0": "a"}, "completion": {"0": "b"}}, "orient="),
            ({"messages": str(said("a", "b"))}, "Python's notation"),
        ):
            with self.refused(advice):
                self.marked(record)

    def test_what_a_template_loses_is_refused(self):  # F8
        with self.refused(r"leaves out message 1 \(system\)"):
            self.marked({"messages": said("a", "b"), "system": "be brief"}, chat_template=INSTRUCT)
        with self.refused("message 2 is not found"):
            self.marked({"messages": said("a", "b c")}, chat_template=template("{{ m.content.split()[0] }}"))
        with self.refused("records.jsonl:1: the chat template refuses the conversation: no"):
            self.marked({"messages": said("a", "b")}, chat_template="{{ raise_exception('no') }}")

    def test_tool_calls_are_trained_and_their_results_are_not(self):
        call = {"role": "assistant", "content": None, "tool_calls": [{"name": "f"}]}
        record = {"messages": [*said("a"), call, {"role": "tool", "content": "1"}, said("", "b")[1]]}
        expected = turn("user", "a") + answer('{"name": "f"}') + turn("tool", "1") + answer("b")
        self.assertEqual(self.marked(record, chat_template=TOOLS), [expected])
        with self.refused("or its tool calls"):
            self.marked(record)

    def test_an_answer_must_end_in_a_token_that_stops_generation(self):  # F2
        record = {"messages": said("a", "b", "c", "d")}
        with self.refused("no special token"):
            self.marked(record, chat_template=template(end="\n") + "{{ eos_token }}")
        with self.refused("pass --eos-token '<.spare.>'"):
            self.marked(record, chat_template=template(end="<|spare|>"))
        texts = self.marked(record, chat_template=template(end="<|spare|>"), eos_token="<|spare|>")
        self.assertIn("[b<|spare|>]", texts[0])

    def test_a_record_with_nothing_to_train_is_refused_or_counted(self):  # F4
        good = {"messages": said("a", "b")}
        for bad, reason in [
            ({"messages": said("a")}, "no answer"),
            ({"prompt": "a", "completion": " "}, "is empty"),
            ({"instruction": "a", "output": None, "text": "a"}, "needs messages"),
            ({"messages": said("a<|im_end|>", "b")}, "boundary of a turn"),
            ({"messages": [{"role": "critic", "content": "a"}]}, "the role"),
            ({"messages": said([{"type": "image"}], "b")}, "not text"),
            ("text", "not an object"),
        ]:
            with self.subTest(reason), self.refused(f"records.jsonl:2: .*{reason}"):
                self.marked(good, bad)
            self.assertEqual(len(self.marked(good, bad, skip_bad_records=True)), 1)

    def test_a_token_beyond_the_models_rows_is_refused(self):  # F11
        with self.refused("only 300 rows"):
            self.examples(CHAT / "train.jsonl", vocabulary=300)

    def test_the_shortcut_finds_the_spans_that_markers_find(self):
        draw = random.Random(0)
        pieces = ["a", " ", "\n", "assistant\n", "é", "😀", "</think>", "[/INST]", "user"]

        def text():
            return "".join(draw.choices(pieces, k=draw.randint(0, 4))) + draw.choice(["x", "y ", "z\n"])

        records = [{"messages": said(*(text() for _ in range(draw.randint(2, 6))))} for _ in range(150)]
        for chosen in (template(), template("{{ m.content | trim }}"), THINKING, INSTRUCT):
            # THINKING drops the last answer's reasoning if a user's message follows, which is refused.
            usable = [r for r in records if chosen != THINKING or len(r["messages"]) % 2 == 0]
            quick = self.marked(*usable, chat_template=chosen)
            with mock.patch.object(ChatTemplate, "_spans_by_frame", return_value=None):
                self.assertEqual(self.marked(*usable, chat_template=chosen), quick)

    def test_a_tokenizer_in_the_manner_of_sentencepiece_works_too(self):
        tokenizer = Tokenizer(models.BPE(unk_token="<|spare|>"))
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        tokenizer.decoder = decoders.Metaspace(prepend_scheme="never")
        specials = ["<s>", "<|im_start|>", "<|im_end|>", "<|spare|>"]
        trainer = trainers.BpeTrainer(
            vocab_size=60, special_tokens=specials, max_token_length=4, show_progress=False
        )
        words = ["[INST]", "[/INST]", "the", "fox", "sees"]
        tokenizer.train_from_iterator(words, trainer)
        tokenizer.save(str(self.model / "tokenizer.json"))
        texts = self.marked({"messages": said("the", "fox sees")}, chat_template=INSTRUCT)
        self.assertEqual(texts, ["<s>[INST] the [/INST][ fox sees <|im_end|>]"])
        text = " ".join(random.Random(0).choices(words, k=40_000))
        self.assertEqual(self.examples(self.write("a.txt", text))[0][0], tokenizer.encode(text).ids + [END])
