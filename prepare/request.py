"""What the command asks to have prepared."""

from dataclasses import dataclass

TASK = "preparing the data"
TOKENIZER_FILES = [
    "tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt", "tokenizer_config.json",
    "special_tokens_map.json", "added_tokens.json", "chat_template.jinja",
]  # fmt: skip


@dataclass
class Request:
    data: list[str]  # files, folders or patterns
    tokenizer: str  # a folder with the tokenizer's files
    checksums: dict[str, str]  # they identify the model, and go into prepared.json
    vocabulary: int
    end_tokens: list[int]  # the config's, of which the first follows each plain text
    stop_tokens: list[int]  # where Transformers' generate stops
    format: str = "auto"
    text_field: str | None = None
    chat_template: str | None = None  # the text of one that replaces the model's; "" is none
    eos_token: str | None = None
    skip_bad_records: bool = False
    drop_unknown_bytes: bool = False
    cache: str = ""
    output: str = ""  # if it is given, the cache is not used
