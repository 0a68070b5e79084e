"""Recognizes the kind of a record, and gives it one of three forms."""

import json
from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]

ROLES = {
    "system": "system", "developer": "developer", "user": "user", "human": "user",
    "assistant": "assistant", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant",
    "model": "assistant", "tool": "tool", "observation": "tool", "ipython": "ipython",
}  # fmt: skip
CONVERSATIONS = ("messages", "conversations", "conversation")
PAIRS = (
    ("prompt", "completion"), ("instruction", "output"), ("instruction", "response"),
    ("prompt", "response"), ("question", "answer"), ("question", "response"), ("input", "output"),
)  # fmt: skip
# These add to the prompt.
CONTEXTS = ("input", "context")
# These go with a conversation or a pair.
SETTINGS = ("system", "system_prompt", "tools", "chat_template_kwargs")
# Other tools' ways to say that a message is not to be trained.
WEIGHTS = ("weight", "train", "training", "loss")
FIELDS = {"text", "system", "history", *CONVERSATIONS, *CONTEXTS, *(name for pair in PAIRS for name in pair)}


class BadRecord(Exception):
    """A fault of one record. Its text completes a sentence that starts with the record's place."""


@dataclass
class Conversation:
    messages: list[Message]
    trained: list[int]  # indices of the assistant's messages
    options: dict[str, Any] = field(default_factory=dict)  # for the chat template


@dataclass
class Completion:
    """A prompt and its completion, for a model without a chat template."""

    prompt: str
    completion: str


def parse(
    record: object, text_field: str | None, has_template: bool, unused: set[str]
) -> Conversation | Completion | str:
    """Adds the names of the fields that it passes over to `unused`."""
    if not isinstance(record, dict):
        raise BadRecord(f"the record is {_shown(record)}, not an object with fields")
    # NaN is how pandas writes an empty cell.
    fields = {
        key.strip().lower(): value for key, value in record.items() if value is not None and value == value
    }

    def uses(*names: str) -> None:
        if len(fields) > 1 and len(unused) < 20:
            unused.update(name for name in fields if name not in names and fields[name] != "")

    if fields and all(isinstance(value, dict) and "0" in value for value in fields.values()):
        raise BadRecord('the record holds whole columns; in pandas, save it with orient="records"')
    if text_field is not None:
        return _text(fields, text_field.lower(), record)
    for name in CONVERSATIONS:
        if fields.get(name, "") != "":
            uses(name, *SETTINGS)
            return _conversation(_messages(fields[name], name), 0, fields)
    for prompt, answer in PAIRS:
        if fields.get(prompt, "") != "" and answer in fields:
            uses(
                prompt,
                answer,
                *SETTINGS,
                *(() if isinstance(fields[prompt], list) else ("history", *CONTEXTS)),
            )
            return _pair(fields, prompt, answer, has_template)
    if "text" in fields and not any(fields.get(name) for pair in PAIRS for name in pair):
        uses("text")
        return _text(fields, "text", record)
    _refuse_wrapper(record)
    raise BadRecord(
        f"the record has {_filled(record)}, but needs messages, conversations, prompt and completion, "
        "instruction and output, or only text; rename or fill its fields, or name one with --text-field"
    )


def _refuse_wrapper(record: dict[str, object]) -> None:
    for name, value in record.items():
        if isinstance(value, list) and value and isinstance(value[0], dict) and FIELDS & value[0].keys():
            raise BadRecord(f"the records seem to be inside the field {_shown(name)}; save that list alone")


def _filled(record: dict[str, object]) -> str:
    names = [name for name, value in record.items() if value not in (None, "")]
    return f"the fields {_shown(names)}" if names else "only empty fields"


def _shown(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= 80 else text[:77] + "..."


def _string(value: object, name: str) -> str:
    if type(value) is int:
        return str(value)
    if not isinstance(value, str):
        raise BadRecord(f"its {name} is {_shown(value)}, not text")
    return value


def _text(fields: dict[str, Any], name: str, record: dict[str, object]) -> str:
    if name not in fields:
        raise BadRecord(f"the record has no {name}, but {_filled(record)}")
    return _string(fields[name], name)


def _structured(value: Any, name: str) -> Any:
    """A table's cell holds a list as JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        advice = (
            "; that is Python's notation, so save the data as JSON Lines" if value.startswith("[{'") else ""
        )
        raise BadRecord(f"its {name} must be a list or its JSON, but is {_shown(value)}{advice}") from None


def _pair(fields: dict[str, Any], prompt: str, answer: str, has_template: bool) -> Conversation | Completion:
    asked, answered = fields[prompt], fields[answer]
    if not isinstance(asked, list):
        extras = [_string(fields[name], name) for name in CONTEXTS if name != prompt and name in fields]
        asked = "\n\n".join([_string(asked, prompt), *(extra for extra in extras if extra.strip())])
        if not has_template and not isinstance(answered, list):
            if not any(fields.get(name) for name in (*SETTINGS, "history")):
                if not _string(answered, answer).strip():
                    raise BadRecord(f"its {answer} is empty")
                return Completion(asked if prompt == "prompt" else asked + "\n\n", _string(answered, answer))
        asked = [*_history(fields), {"role": "user", "content": asked}]
    if not isinstance(answered, list):
        answered = [{"role": "assistant", "content": answered}]
    return _conversation(_messages(asked + answered, prompt), len(asked), fields)


def _history(fields: dict[str, Any]) -> list[Message]:
    turns = _structured(fields.get("history") or [], "history")
    if not isinstance(turns, list) or any(not isinstance(turn, list) or len(turn) != 2 for turn in turns):
        raise BadRecord("its history must be a list of pairs, each a prompt and its answer")
    return [{"role": r, "content": text} for turn in turns for r, text in zip(("user", "assistant"), turn)]


def _messages(value: object, name: str) -> list[Message]:
    items = _structured(value, name)
    if not isinstance(items, list):
        raise BadRecord(f"its {name} is {_shown(value)}, not a list of messages")
    return [_message(item, number) for number, item in enumerate(items, 1)]


def _message(item: object, number: int) -> Message:
    if not isinstance(item, dict):
        raise BadRecord(f"message {number} is {_shown(item)}, not an object")
    if len(item) == 2 and item.get("role") in ("user", "assistant") and type(item.get("content")) is str:
        return item
    message = {key: value for key, value in item.items() if value is not None}
    role = message.pop("role", None) or message.pop("from", None)
    if not isinstance(role, str) or role.strip().lower() not in ROLES:
        raise BadRecord(f"message {number} has the role {_shown(role)}; use system, user, assistant or tool")
    content = message.pop("content", message.pop("value", "" if message.get("tool_calls") else None))
    name = f"content in message {number}"
    if isinstance(content, list):
        if any(not isinstance(part, dict) or part.get("type") != "text" for part in content):
            raise BadRecord(f"message {number} has a part that is not text")
        content = "".join(_string(part.get("text"), name) for part in content)
    if not message.get("tool_calls"):
        message.pop("tool_calls", None)
    return {"role": ROLES[role.strip().lower()], "content": _string(content, name), **message}


def _conversation(messages: list[Message], first_trained: int, fields: dict[str, Any]) -> Conversation:
    system = _string(fields.get("system") or fields.get("system_prompt", ""), "system")
    if system.strip() and messages and messages[0] != {"role": "system", "content": system}:
        if messages[0]["role"] == "system":
            raise BadRecord("it has a system message, and another in its system field; keep one")
        messages.insert(0, {"role": "system", "content": system})
        first_trained += 1
    trained = []
    for index, message in enumerate(messages):
        weights = [message.pop(name) for name in WEIGHTS if name in message] if len(message) > 2 else []
        weight = weights[0] if weights else 1
        if message["role"] != "assistant" or index < first_trained or weight == 0:
            continue
        if weight != 1:
            raise BadRecord(f"message {index + 1} has the weight {_shown(weight)}, but only 0 and 1 work")
        if not message["content"].strip() and "tool_calls" not in message:
            raise BadRecord(f"the assistant's answer, message {index + 1}, is empty")
        trained.append(index)
    if not trained:
        raise BadRecord("the conversation has no answer of the assistant to train on")
    options = _structured(fields.get("chat_template_kwargs") or {}, "chat_template_kwargs")
    if not isinstance(options, dict):
        raise BadRecord("its chat_template_kwargs must be an object")
    if fields.get("tools"):
        options = options | {"tools": _structured(fields["tools"], "tools")}
    return Conversation(messages, trained, options)
