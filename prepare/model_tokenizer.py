"""Loads a model's tokenizer with Transformers, and encodes texts with it."""

import re
from array import array
from pathlib import Path
from typing import Any

from channel import InputError
from records import BadRecord
from token_positions import byte_letters
from tokenizers import Tokenizer, decoders
from transformers import AutoTokenizer, PreTrainedTokenizerFast


def load_tokenizer(folder: Path) -> Any:
    # Without a config of its own, AutoTokenizer would guess a class, and rebuild the tokenizer for that.
    stands_alone = (folder / "tokenizer.json").exists() and not (folder / "tokenizer_config.json").exists()
    loader = PreTrainedTokenizerFast if stands_alone else AutoTokenizer
    try:
        return loader.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    except ImportError:
        raise
    except Exception as fault:  # the libraries raise plain exceptions
        raise InputError(f"Transformers cannot load the tokenizer: {fault}") from None


class Encoder:
    """Holds a tokenizer that adds no token, pads nothing and cuts nothing."""

    def __init__(self, tokenizer: Any, drop_unknown_bytes: bool) -> None:
        self.backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self.backend.no_padding()
        self.backend.no_truncation()
        sample = self.backend.encode("a")
        own = [index for index, word in enumerate(sample.word_ids) if word is not None] or [0]
        # What the tokenizer puts around a text, such as a BOS token.
        self.prefix = array("i", sample.ids[: own[0]])
        self.suffix = array("i", sample.ids[own[-1] + 1 :])
        self.backend.post_processor = None  # it would also trim the offsets
        self.unknown_byte = None if drop_unknown_bytes else self._unknown_bytes()

    def _unknown_bytes(self) -> re.Pattern[bytes] | None:
        """A byte-level tokenizer silently drops the bytes that its vocabulary lacks."""
        if not isinstance(self.backend.decoder, decoders.ByteLevel):
            return None
        absent = [byte for byte, letter in byte_letters().items() if self.backend.token_to_id(letter) is None]
        return re.compile(b"[" + re.escape(bytes(absent)) + b"]") if absent else None

    def check(self, text: str) -> None:
        try:
            encoded = text.encode()
        except UnicodeEncodeError as fault:
            near = text[max(0, fault.start - 20) : fault.start]
            is_byte = (
                "\udc80" <= text[fault.start] <= "\udcff"
            )  # as the reader keeps one that it cannot decode
            cause = (
                "not UTF-8; save the file as UTF-8" if is_byte else "half of a pair of \\u escapes; remove it"
            )
            raise BadRecord(f"the text after {near!r} is {cause}") from None
        if self.unknown_byte and (found := self.unknown_byte.search(encoded)):
            raise BadRecord(
                f"the tokenizer has no token for the byte 0x{found[0].hex().upper()}; remove such "
                "characters, or pass --drop-unknown-bytes to leave them out"
            )

    def encode(self, text: str) -> "array[int]":
        return array("i", self.backend.encode(text, add_special_tokens=False).ids)

    def with_prefix(self, ids: "array[int]") -> "array[int]":
        """Starts a text that is not from a template as the tokenizer would, unless it already starts so."""
        return ids if ids[: len(self.prefix)] == self.prefix else self.prefix + ids

    def encode_text(self, text: str) -> list[int]:
        try:
            self.check(text)
        except BadRecord as fault:
            raise InputError(f"the prompt: {fault}") from None
        return self.with_prefix(self.encode(text)).tolist()
