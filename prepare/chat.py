"""Renders a conversation with a chat template, and finds the assistant's turns in the text.

A turn is found by rendering the conversation again with a marker in its place, since the two texts differ
only there. That holds for any template, also for one that rewrites earlier turns.
"""

import functools
import os
import re
from dataclasses import dataclass
from typing import Any

from channel import InputError
from records import BadRecord, Conversation, Message

MARKER = "\ue000marker\ue001"
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
Span = tuple[int, int]  # characters, from the first to past the last


@dataclass
class Frame:
    """What the template writes around the contents of messages with certain roles."""

    literals: list[str]  # before each content, and after the last
    margins: dict[int, Span]  # how far a turn reaches before and past its content


class ChatTemplate:
    def __init__(self, tokenizer: Any, stop_texts: list[str]) -> None:
        self.tokenizer = tokenizer
        self.stop_texts = stop_texts
        self.stop = re.compile("|".join(map(re.escape, stop_texts)) or "(?!)")
        self.dropped_reasoning = 0  # the answers that the template has written without theirs
        self.frame_of = functools.lru_cache(1024)(self._frame)
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        delimiters = {*stop_texts, *(text for text in special if text in sample_text(tokenizer))}
        self.delimiter = re.compile("|".join(map(re.escape, delimiters)) or "(?!)")

    def render(self, conversation: Conversation) -> tuple[str, list[Span]]:
        """Returns the text, and the spans to train on. Each ends with a token at which generation stops."""
        messages = conversation.messages
        for number, message in enumerate(messages, 1):
            if found := self.delimiter.search(message["content"]):
                raise BadRecord(
                    f"message {number} contains {found[0]}, which the model would take for the boundary of "
                    "a turn; remove it, since the chat template adds such tokens"
                )
        text = self._apply(messages, conversation.options)
        return text, self._spans_by_frame(conversation, text) or self._spans_by_markers(conversation, text)

    def _apply(self, messages: list[Message], options: dict[str, Any], prompts: bool = False) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=prompts, **options
            )
        except Exception as fault:  # a template may raise anything
            raise BadRecord(f"the chat template refuses the conversation: {fault}") from None

    def _spans_by_frame(self, conversation: Conversation, text: str) -> list[Span] | None:
        """Most texts are a known frame with the contents filled in, which saves rendering them again."""
        messages = conversation.messages
        if conversation.options or any(len(message) > 2 for message in messages):
            return None
        frame = self.frame_of(tuple(message["role"] for message in messages), tuple(conversation.trained))
        if frame is None:
            return None
        for trims in (False, True):
            spans, at = [], 0
            for index, message in enumerate(messages):
                content = message["content"].strip() if trims else message["content"]
                if not text.startswith(frame.literals[index] + content, at):
                    break
                at += len(frame.literals[index]) + len(content)
                if margin := frame.margins.get(index):
                    spans.append((at - len(content) - margin[0], at + margin[1]))
            else:
                if text[at:] == frame.literals[-1]:
                    return spans
        return None

    def _frame(self, roles: tuple[str, ...], trained: tuple[int, ...]) -> Frame | None:
        contents = [f"\ue002{index}\ue003" for index in range(len(roles))]
        messages: list[Message] = [{"role": r, "content": content} for r, content in zip(roles, contents)]
        try:
            text = self._apply(messages, {})
            spans = self._spans_by_markers(Conversation(messages, list(trained)), text)
        except BadRecord:
            return None
        parts = re.split("(\ue002[0-9]+\ue003)", text)
        if parts[1::2] != contents:
            return None
        starts = [text.index(content) for content in contents]
        margins = {i: (starts[i] - a, b - starts[i] - len(contents[i])) for i, (a, b) in zip(trained, spans)}
        return Frame(parts[::2], margins)

    def _spans_by_markers(self, conversation: Conversation, text: str) -> list[Span]:
        messages, options = conversation.messages, conversation.options
        spans: list[Span] = []
        for index, message in enumerate(messages):
            is_trained = index in conversation.trained
            if not is_trained and message["content"].strip() in text:
                continue
            marked = {"role": message["role"], "content": MARKER} if is_trained else message
            probe = self._apply(
                [*messages[:index], marked | {"content": MARKER}, *messages[index + 1 :]], options
            )
            if MARKER not in probe or (is_trained and not self._has_all_of(messages, index, text, options)):
                raise BadRecord(
                    f"the chat template leaves out message {index + 1} ({message['role']}), or its tool "
                    "calls; rewrite the message, or pass another template with --chat-template"
                )
            if is_trained:
                spans.append(self._span(conversation, index, text, probe))
        return spans

    def _has_all_of(self, messages: list[Message], index: int, text: str, options: dict[str, Any]) -> bool:
        if "tool_calls" not in messages[index]:
            return True
        without = {key: value for key, value in messages[index].items() if key != "tool_calls"}
        return self._apply([*messages[:index], without, *messages[index + 1 :]], options) != text

    def _span(self, conversation: Conversation, index: int, text: str, probe: str) -> Span:
        messages, options = conversation.messages, conversation.options
        start = len(os.path.commonprefix([text, probe]))
        end = len(text) - len(os.path.commonprefix([text[start:][::-1], probe[::-1]]))
        answer = messages[index]["content"].rpartition("</think>")[2].strip()
        if "tool_calls" not in messages[index] and answer not in text[start:end]:
            raise BadRecord(f"message {index + 1} is not found in the text that the chat template makes")
        # The model writes whatever follows the generation prompt, such as an empty thinking block.
        if index > 0:
            prompt = self._apply(messages[:index], options, prompts=True)
            has_header = prompt != self._apply(messages[:index], options)
            if text.startswith(prompt) and (has_header or not text[len(prompt) : start].strip()):
                start = min(start, len(prompt))
        # A tool call may end with another stop token, whose last characters look the same.
        nearby = self.stop.finditer(text, max(start, end - max(map(len, self.stop_texts), default=0)))
        stop = next((found for found in nearby if found.end() >= end), None)
        if stop is None or text[end : stop.start()].strip():
            self._refuse_ending(messages[:index], options)
        self._check_reasoning(conversation, index, text[start:end])
        return start, stop.end() if stop else end

    def _check_reasoning(self, conversation: Conversation, index: int, written: str) -> None:
        """A template may drop the reasoning of earlier turns, as it would in a chat."""
        message = conversation.messages[index]
        parts = [message["content"].rpartition("</think>")[0].rpartition("<think>")[2]]
        parts += [str(message.get(name, "")) for name in REASONING_FIELDS]
        if all(part.strip() in written for part in parts):
            return
        if index == conversation.trained[-1]:
            raise BadRecord(
                f"the chat template leaves out the reasoning of message {index + 1}, so it would not be "
                "trained; remove the reasoning, or pass a --chat-template that keeps it"
            )
        self.dropped_reasoning += 1

    def _refuse_ending(self, before: list[Message], options: dict[str, Any]) -> None:
        text = self._apply([*before, {"role": "assistant", "content": MARKER}], options)
        rest = text.partition(MARKER)[2].lstrip()
        others = (token for token in self.tokenizer.get_added_vocab() if token not in self.stop_texts)
        ending = next((token for token in others if rest.startswith(token)), None)
        stops = ", ".join(self.stop_texts) or "no token"
        raise InputError(
            f"the chat template ends the assistant's turn with {ending or 'no special token'}, but "
            f"generation stops at {stops}, so the model would not learn to stop; "
            + (f"pass --eos-token '{ending}'" if ending else "pass a --chat-template that writes one")
        )


def sample_text(tokenizer: Any) -> str:
    """Returns a short conversation in the tokenizer's template, or "" if it has none that takes one."""
    turns = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]
    for messages in ([{"role": "system", "content": "a"}, *turns], turns):
        try:
            return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        except Exception:  # a template may raise anything
            continue
    return ""
