"""Turns records into tokens and labels. Each example is rendered once, and tokenized once."""

import contextlib
from array import array
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import records
from channel import InputError, report_progress
from chat import ChatTemplate, Span, sample_text
from data_files import format_of
from model_tokenizer import Encoder, load_tokenizer
from prepared_folder import FolderWriter
from readers import Reader, TextPiece
from records import BadRecord
from request import TASK, Request
from token_positions import Encoded, PositionEncoder

BATCH_CHARACTERS = 1 << 20


@dataclass(slots=True)
class Example:
    reader: Reader
    line: int
    text: str
    spans: list[Span]  # empty for plain text, of which all is trained
    is_templated: bool = False
    piece: TextPiece | None = None

    def place(self) -> str:
        return self.reader.place(self.line)

    def characters(self) -> list[int]:
        """Returns those at which its tokens are to be found."""
        if self.piece is not None:
            return [self.piece.begin, self.piece.end]
        return [character for start, end in self.spans for character in (start, end - 1)]


class Preparation:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.tokenizer = load_tokenizer(Path(request.tokenizer))
        self.own_sample = sample_text(self.tokenizer)
        if request.chat_template is not None:
            self.tokenizer.chat_template = request.chat_template or None
        self.encoder = Encoder(self.tokenizer, request.drop_unknown_bytes)
        self.texts_of_added = {i: token.content for i, token in self.tokenizer.added_tokens_decoder.items()}
        self.beyond_vocabulary = max(self.tokenizer.get_vocab().values()) >= request.vocabulary
        self.stops = self._stop_tokens()
        texts = [self.tokenizer.decode([token]) for token in self.stops]
        self.template = ChatTemplate(self.tokenizer, texts) if self.tokenizer.chat_template else None
        self.kinds: set[str] = set()
        self.unused_fields: set[str] = set()
        self.skipped = 0
        self.first_skipped = ""
        self.longest = (0, "")
        self.shown: list[tuple[str, bool]] = []

    def _stop_tokens(self) -> list[int]:
        """The first is the one that ends a completion."""
        stops = list(self.request.stop_tokens)
        if self.request.eos_token is not None:
            ids = self.encoder.encode(self.request.eos_token).tolist()
            if len(ids) != 1:
                raise InputError(
                    f"--eos-token {self.request.eos_token!r} is not one token of the tokenizer; name one "
                    "that it has, with a template that writes it"
                )
            return list(dict.fromkeys(ids + stops))
        return sorted(stops, key=lambda token: token != self.tokenizer.eos_token_id)

    def write(self, files: list[Path], folder: Path) -> None:
        encode = PositionEncoder(self.encoder.backend).encode
        with contextlib.closing(FolderWriter(folder, self.request.vocabulary)) as writer:
            # While the tokenizer's threads work on one batch, this thread stores the one before it and
            # renders the next.
            with ThreadPoolExecutor(2) as pool:
                pending = []
                for batch in self._batches(files):
                    texts, characters = [e.text for e in batch], [e.characters() for e in batch]
                    pending.append((batch, pool.submit(encode, texts, characters)))
                    if len(pending) > 2:
                        batch, encodings = pending.pop(0)
                        self._store(batch, encodings.result(), writer)
                for batch, encodings in pending:
                    self._store(batch, encodings.result(), writer)
            if writer.examples == 0:
                why = f"; the first bad record is {self.first_skipped}" if self.skipped else ""
                raise InputError(f"there are no examples in {', '.join(self.request.data)}{why}")
            writer.finish(self._describe(files, writer))

    def _batches(self, files: list[Path]) -> Iterator[list[Example]]:
        wanted = {self.request.text_field.lower()} if self.request.text_field else records.FIELDS
        total, done = sum(file.stat().st_size for file in files), 0
        batch: list[Example] = []
        size = 0
        for file in files:
            reader = Reader(file, format_of(file, self.request.format), lambda name: name.lower() in wanted)
            for line, record in reader:
                try:
                    example = self._render(reader, line, record)
                except BadRecord as fault:
                    self._skip(reader.place(line), fault, isinstance(record, TextPiece))
                    continue
                if example is None:
                    continue
                batch.append(example)
                size += len(example.text) + 100
                if size >= BATCH_CHARACTERS:
                    yield batch
                    batch, size = [], 0
                    report_progress(TASK, 0.99 * (done + reader.bytes_read()), total)
            done += file.stat().st_size
        yield batch

    def _skip(self, place: str, fault: BadRecord, is_part_of_text: bool) -> None:
        if is_part_of_text:
            raise InputError(f"{place} or a later line: {fault}")
        if not self.request.skip_bad_records:
            raise InputError(f"{place}: {fault}. --skip-bad-records leaves such records out")
        self.skipped += 1
        self.first_skipped = self.first_skipped or f"{place}: {fault}"

    def _render(self, reader: Reader, line: int, record: object) -> Example | None:
        if isinstance(record, TextPiece):
            if record.is_first and self.request.format == "auto" and record.text.lstrip().startswith('{"'):
                raise InputError(f"{reader.file} looks like JSON; pass --data-format jsonl, or text")
            example = Example(reader, line, record.text, [], piece=record)
        else:
            parsed = records.parse(
                record, self.request.text_field, self.template is not None, self.unused_fields
            )
            if isinstance(parsed, str):
                if not parsed.strip():
                    return None
                example = Example(reader, line, parsed, [])
            elif isinstance(parsed, records.Completion):
                text = parsed.prompt + parsed.completion
                example = Example(reader, line, text, [(len(parsed.prompt), len(text))])
            elif self.template is None:
                raise InputError(
                    f"{reader.place(line)} is a conversation, but the model has no chat template; use the "
                    "model's instruction-tuned version, or pass a template with --chat-template"
                )
            else:
                example = Example(reader, line, *self.template.render(parsed), is_templated=True)
        self.encoder.check(example.text)
        return example

    def _store(self, batch: list[Example], encodings: list[Encoded], writer: FolderWriter) -> None:
        for example, encoding in zip(batch, encodings):
            ids, spans = (self._label_turns if example.spans else self._label_text)(example, encoding)
            if self.beyond_vocabulary and max(ids, default=0) >= self.request.vocabulary:
                raise InputError(
                    f"{example.place()}: the token {self.tokenizer.decode([max(ids)])!r} has the id "
                    f"{max(ids)}, but the model has only {self.request.vocabulary} rows for tokens; resize "
                    "its embeddings with Transformers, or use the tokenizer that it was trained with"
                )
            self.shown = self.shown or self._marked(ids.tolist(), spans)
            self.kinds.add("turns" if example.spans else "text")
            writer.add(ids, spans)
            if example.piece is None or example.piece.is_last:
                length = writer.end_example()
                if length > self.longest[0]:
                    self.longest = (length, str(example.reader.file) if example.piece else example.place())
        writer.flush()

    def _label_turns(self, example: Example, encoded: Encoded) -> tuple["array[int]", list[Span]]:
        """A token is trained if any of its characters is."""
        ids, positions = encoded
        spans = [(first, last + 1) for first, last in zip(positions[::2], positions[1::2])]
        for index, (first, end) in enumerate(spans):
            if first >= len(ids) or (
                example.is_templated and (end > len(ids) or ids[end - 1] not in self.stops)
            ):
                raise InputError(
                    f"{example.place()}: the tokens of an answer do not end with one at which generation "
                    "stops; check that the tokenizer has that token among its added tokens"
                )
            # The token that starts the turn may have swallowed the answer's leading space, as Phi-3's does.
            if added := self.texts_of_added.get(ids[first], "").strip():
                answer = example.text[slice(*example.spans[index])]
                if answer[0].isspace() and not answer.lstrip().startswith(added):
                    spans[index] = (first + 1, end)
        if example.is_templated:
            return ids, spans
        started = self.encoder.with_prefix(ids)
        whole = started + self._ending(ids, self.stops)
        return whole, [(len(started) - len(ids) + spans[0][0], len(whole))]

    def _label_text(self, example: Example, encoded: Encoded) -> tuple["array[int]", list[Span]]:
        ids, piece = encoded.ids, example.piece
        if piece is not None:
            begin, end = encoded.positions
            ids = ids[0 if piece.is_first else begin : None if piece.is_last else end]
        if piece is None or piece.is_first:
            ids = self.encoder.with_prefix(ids)
        if piece is None or piece.is_last:
            ends = self.stops if self.request.eos_token else self.request.end_tokens + self.stops
            ids = ids + (self.encoder.suffix or self._ending(ids, ends))
        return ids, [(0, len(ids))]

    def _ending(self, ids: "array[int]", choices: list[int]) -> "array[int]":
        if not choices:
            raise InputError("the model has no eos_token_id to end an example with; pass --eos-token")
        return array("i", [] if len(ids) > 1 and ids[-1] in choices else choices[:1])

    def _marked(self, ids: list[int], spans: list[Span]) -> list[tuple[str, bool]]:
        """Decodes an example in parts, each with whether it is trained."""
        edges = [0, *(edge for span in spans for edge in span), len(ids)]
        parts = []
        for index, (first, end) in enumerate(zip(edges, edges[1:])):
            text = self.tokenizer.decode(ids[first:end], clean_up_tokenization_spaces=False)
            parts.append((text if len(text) <= 400 else f"{text[:250]} ... {text[-100:]}", index % 2 == 1))
        return [part for part in parts if part[0]]

    def _describe(self, files: list[Path], writer: FolderWriter) -> dict[str, object]:
        sample = sample_text(self.tokenizer) if "turns" in self.kinds else ""
        used = {i: text for i, text in self.texts_of_added.items() if i < len(writer.used) and writer.used[i]}
        known = {*self.request.stop_tokens, *self.request.end_tokens, self.tokenizer.bos_token_id}
        return {
            "plain_text": self.kinds == {"text"},
            "longest": dict(zip(("tokens", "place"), self.longest)),
            "skipped": {"records": self.skipped, "first": self.first_skipped},
            "unused_fields": sorted(name[:40] for name in self.unused_fields)[:20],
            "dropped_reasoning": self.template.dropped_reasoning if self.template else 0,
            "first_example": [{"text": text, "trained": trained} for text, trained in self.shown],
            "sources": [str(file.resolve()) for file in files],
            **self.request.checksums,
            "chat_template": self.request.chat_template,
            "stop_tokens": self.stops if self.request.eos_token else None,
            "added_tokens": [
                {
                    "id": i,
                    "text": text,
                    "new": text in sample and text not in self.own_sample and i not in known,
                }
                for i, text in used.items()
            ],
        }
