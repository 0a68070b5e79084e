"""Encodes a batch of texts, and finds the tokens at given characters.

The tokenizers library is a fifth faster if it need not track offsets. A byte-level token spells the text that
it stands for, so its offsets follow from the lengths of the tokens before it.
"""

import bisect
import itertools
import unicodedata
from array import array
from typing import NamedTuple

import numpy
from numpy.typing import NDArray
from tokenizers import Encoding, Tokenizer, decoders, normalizers, pre_tokenizers


class Encoded(NamedTuple):
    ids: "array[int]"
    positions: list[int]  # for each character that was asked for, the first token that ends after it


def byte_letters() -> dict[int, str]:
    """Returns how a byte-level vocabulary spells each byte: as itself if visible, else from 256 on."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    visible = [ord(letter) for letter in alphabet if ord(letter) < 256]
    return dict(zip(visible + [byte for byte in range(256) if byte not in visible], alphabet))


class PositionEncoder:
    def __init__(self, backend: Tokenizer) -> None:
        self.backend = backend
        self.widths = self._widths()

    def _widths(self) -> NDArray[numpy.int32] | None:
        """Returns how many characters start in each token, unless the tokenizer may add characters."""
        backend = self.backend
        if not isinstance(backend.decoder, decoders.ByteLevel):
            return None
        if backend.normalizer is not None and not isinstance(backend.normalizer, normalizers.NFC):
            return None
        continuations = {ord(letter): None for byte, letter in byte_letters().items() if byte >> 6 == 2}
        widths = {i: len(token.translate(continuations)) for token, i in backend.get_vocab().items()}
        widths |= {i: len(token.content) for i, token in backend.get_added_tokens_decoder().items()}
        table = numpy.zeros(max(widths) + 1, numpy.int32)
        table[list(widths)] = list(widths.values())
        adds_space = table[backend.encode("a", add_special_tokens=False).ids].sum() != 1
        return None if adds_space or getattr(backend.model, "unk_token", None) else table

    def encode(self, texts: list[str], characters: list[list[int]]) -> list[Encoded]:
        if self.widths is None and any(characters):
            return self._with_offsets(texts, characters)
        ids = [array("i", one.ids) for one in self.backend.encode_batch_fast(texts, add_special_tokens=False)]
        if self.widths is None or not any(characters):
            return [Encoded(own, []) for own in ids]

        # Tokens and characters are counted through the whole batch.
        ends = numpy.concatenate([[0], self.widths[numpy.frombuffer(b"".join(ids), numpy.intc)].cumsum()])
        firsts = list(itertools.accumulate(map(len, ids), initial=0))
        starts = ends[firsts].tolist()
        wanted = [start + character for start, own in zip(starts, characters) for character in own]
        found = iter((ends.searchsorted(wanted, "right") - 1).tolist())
        results = []
        for index, text in enumerate(texts):
            positions = [next(found) - firsts[index] for _ in characters[index]]
            if positions and not self._is_spelt_by(text, starts[index + 1] - starts[index]):
                results += self._with_offsets([text], [characters[index]])
            else:
                results.append(Encoded(ids[index], positions))
        return results

    def _is_spelt_by(self, text: str, characters: int) -> bool:
        """The tokenizer may have dropped unknown bytes or the spaces beside a token, or composed accents."""
        return len(text) == characters and (
            not self.backend.normalizer or unicodedata.is_normalized("NFC", text)
        )

    def _with_offsets(self, texts: list[str], characters: list[list[int]]) -> list[Encoded]:
        encodings = self.backend.encode_batch(texts, add_special_tokens=False)
        return [
            Encoded(array("i", encoding.ids), [_position(encoding, character) for character in own])
            for encoding, own in zip(encodings, characters)
        ]


def _position(encoding: Encoding, character: int) -> int:
    token = encoding.char_to_token(character)
    if token is not None:
        return token
    return bisect.bisect_right(range(len(encoding)), character, key=lambda i: encoding.token_to_chars(i)[1])
