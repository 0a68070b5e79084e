"""Fetches a model or an adapter from the Hugging Face Hub, into that library's own cache."""

import io
from pathlib import Path
from typing import Any

from channel import InputError, report_progress
from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, LocalEntryNotFoundError
from request import TOKENIZER_FILES
from tqdm import tqdm

PATTERNS = {
    "config": ["config.json"],
    "tokenizer": ["config.json", "generation_config.json", *TOKENIZER_FILES],
    "weights": ["config.json", "model.safetensors", "model-*.safetensors", "model.safetensors.index.json"],
    "adapter": ["adapter_config.json", "adapter_model.safetensors"],
}


def fetch(name: str, part: str) -> str:
    """Returns the folder of `name`, which may end in @REVISION. `part` is a key of PATTERNS."""
    repository, _, revision = name.partition("@")

    class Progress(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **{**options, "file": io.StringIO(), "mininterval": 0.2})

        def display(self, *_: Any, **__: Any) -> None:
            if self.unit == "B" and (self.total or 0) > 20e6 and self.n > 0:
                report_progress(f"fetching {repository}", self.n, self.total)

    patterns = PATTERNS[part] + (PATTERNS["tokenizer"] if part == "weights" else [])
    try:
        folder = snapshot_download(
            repository, revision=revision or None, allow_patterns=patterns, tqdm_class=Progress
        )
    except GatedRepoError:
        raise InputError(f"{repository} is gated; accept its terms on the Hub, and set HF_TOKEN") from None
    except (HfHubHTTPError, LocalEntryNotFoundError) as fault:
        reason = str(fault).strip().splitlines()[0]
        raise InputError(
            f"{name} is not a folder here, and the Hugging Face Hub does not give it ({reason}); "
            "check the name and the network, and set HF_TOKEN if it is private"
        ) from None
    needed = {"adapter": "adapter_config.json", "weights": "model*.safetensors"}.get(part, "config.json")
    if not any(Path(folder).glob(needed)):
        raise InputError(f"{name} has no {needed}; download it, convert it, and name the folder")
    return folder
