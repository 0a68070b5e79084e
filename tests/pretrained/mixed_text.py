"""Seeded text that mixes scripts, spaces, digits, marks and special tokens, to trouble a tokenizer."""

import random
import unicodedata
from pathlib import Path

BLOCKS = [
    (0x00, 0x7F), (0x80, 0x24F), (0x300, 0x36F), (0x370, 0x3FF), (0x400, 0x4FF), (0x590, 0x6FF),
    (0x900, 0x97F), (0xE00, 0xE7F), (0x1800, 0x18AF), (0x2000, 0x218F), (0x2460, 0x24FF), (0x3000, 0x30FF),
    (0x4E00, 0x9FA5), (0xAC00, 0xD7A3), (0xFF00, 0xFFEF), (0x1D400, 0x1D7FF), (0x1F300, 0x1F64F),
]  # fmt: skip
JOINTS = [
    " ", " ", " ", "", "  ", "\n", "\r\n", "\n\n  ", "\t", "\u00a0", "\u3000", "\u180e", "\u0085", "\x1c",
    "'s ", "'LL ", "'t", ", ", "...", " 12345 ", "3.14", "<|endoftext|>", "<|im_end|>", "<|end", "\u200d",
]  # fmt: skip


def mixed_text(size, seed):
    """At least `size` bytes of UTF-8."""
    draw = random.Random(seed)
    words = (Path(__file__).parent.parent / "reference/text.txt").read_text().split()
    alphabets = [
        [chr(code) for code in range(first, last + 1) if unicodedata.category(chr(code)) != "Cn"]
        for first, last in BLOCKS
    ]
    parts = []
    while size > 0:
        foreign = "".join(draw.choices(draw.choice(alphabets), k=draw.randint(1, 8)))
        parts.append(draw.choice([foreign, draw.choice(words)]) + draw.choice(JOINTS))
        size -= len(parts[-1].encode())
    return "".join(parts)
