"""The Python side of `deepshard prepare`. The command starts it, and talks to it as channel.py describes."""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import channel


class Session:
    """Answers the requests. Each imports what it needs, so that a cached result comes at once."""

    def fetch(self, name: str, part: str) -> str:
        import hub

        return hub.fetch(name, part)

    def prepare(self, **request: Any) -> str:
        import cache
        from request import Request

        return str(cache.prepare(Request(**request)))

    def open_tokenizer(self, folder: str) -> int:
        from model_tokenizer import load_tokenizer

        self.tokenizer = load_tokenizer(Path(folder))
        return max(self.tokenizer.get_vocab().values()) + 1

    def encode(self, text: str) -> list[int]:
        from model_tokenizer import Encoder

        return Encoder(self.tokenizer, drop_unknown_bytes=False).encode_text(text)

    def encode_chat(self, messages: list[dict[str, str]]) -> list[int]:
        if not self.tokenizer.chat_template:
            raise channel.InputError("the model has no chat template; leave out --chat")
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    channel.take_stdout()
    session = Session()
    for line in sys.stdin.buffer:
        arguments = json.loads(line)
        action: Callable[..., object] = getattr(session, arguments.pop("do"))
        try:
            channel.send(result=action(**arguments))
        except ImportError as fault:
            channel.send(missing=str(fault))
        except (channel.InputError, OSError) as fault:
            channel.send(error=str(fault))
        except Exception as fault:
            channel.send(error=f"{type(fault).__name__}: {fault}")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
