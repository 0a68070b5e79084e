import random
import unittest

from token_positions import PositionEncoder
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

# NFC makes one character of the first accent, and two of the last letter.
PARTS = [*"ab  \n", "the", "é", "e\u0301", "\u0958", "日本", "🙂", "<end>", "<pad> "]


def text(draw, parts=PARTS):
    return "".join(draw.choices(parts, k=draw.randint(1, 30)))


def byte_level(draw, normalizer=None, prefix_space=False, alphabet=None):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space)
    tokenizer.decoder = decoders.ByteLevel()
    letters = pre_tokenizers.ByteLevel.alphabet() if alphabet is None else alphabet
    trainer = trainers.BpeTrainer(vocab_size=len(letters) + 25, initial_alphabet=letters, show_progress=False)
    tokenizer.train_from_iterator([text(draw, PARTS[:-3]) for _ in range(50)], trainer)
    tokenizer.add_special_tokens(["<end>", AddedToken("<pad>", rstrip=True)])
    return tokenizer


class TokenPositions(unittest.TestCase):
    def test_they_are_those_of_the_tokenizers_own_offsets(self):
        draw = random.Random(0)
        kinds = [{}, {"normalizer": normalizers.NFC()}, {"normalizer": normalizers.NFKD()}]
        for options in [*kinds, {"prefix_space": True}, {"alphabet": []}]:
            tokenizer = byte_level(draw, **options)
            texts = [text(draw) for _ in range(300)]
            characters = [list(range(len(one) + 1)) for one in texts]
            for one, (ids, positions) in zip(texts, PositionEncoder(tokenizer).encode(texts, characters)):
                encoding = tokenizer.encode(one)
                ends = [end for _, end in encoding.offsets]
                expected = [
                    next((i for i, end in enumerate(ends) if end > c), len(ends)) for c in range(len(one) + 1)
                ]
                self.assertEqual((ids.tolist(), positions), (encoding.ids, expected), (options, one))
