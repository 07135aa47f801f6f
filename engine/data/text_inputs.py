"""What a model of texts reads: one text, a pair of texts, or a chat, which is a list of messages.

A message is a mapping with a `role` and a `content`, as transformers' chat templates take it. People store
chats in several other ways, and `read_chat` brings each to that one.
"""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tunnelprobe.data.limits import MAX_CHARACTERS, UnreadableInputError
from tunnelprobe.errors import InputError
from tunnelprobe.files import decode_text
from tunnelprobe.progress import without_notes

SYSTEM = "system"
USER = "user"
ASSISTANT = "assistant"

Message = dict[str, Any]

# The second name of each is ShareGPT's.
_ROLE_KEYS = ("role", "from")
_CONTENT_KEYS = ("content", "value")
_ROLE_OF_NAME = {
    "system": SYSTEM,
    **dict.fromkeys(("user", "human"), USER),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "bot", "model"), ASSISTANT),
}

_OPENS_OBJECT = re.compile(r"""\s*\[?\s*\{\s*["']""")
_ROLE_KEY = re.compile(r"""["'](role|from)["']\s*:""")
# The role of a lone message, or the list of all roles in a chat that is stored by key.
_ROLE_OF_OBJECT = re.compile(r"""["'](role|from)["']\s*:\s*(\[|["'](system|user|human|assistant|gpt)["'])""")
# A string in Python's syntax, or else the end of an object that the next one follows with no comma.
_STRING_OR_GAP = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")|\}(?=\s+\{)""")
_MAX_BYTES_PER_CHARACTER = 4
_WRITTEN_PER_CHARACTER = 12  # the most, since JSON may spell an emoji as two escapes
_PARSING_ERRORS = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


class TextPair(NamedTuple):
    """Two texts that are one input, such as a premise and a hypothesis."""

    first: str
    second: str


@dataclass(frozen=True)
class Chat:
    """The messages of one conversation, oldest first. There is at least one."""

    messages: tuple[Message, ...]

    @classmethod
    def of(cls, given: "TextInput") -> "Chat":
        """Return a text as a user's message, a pair as that and its answer, or a chat as it is."""
        if isinstance(given, Chat):
            return given
        turns = zip((USER, ASSISTANT), texts_in(given), strict=False)
        return cls(tuple({"role": role, "content": text} for role, text in turns))


TextInput = str | TextPair | Chat


def texts_in(given: TextInput) -> list[str]:
    """Return the one text, the two of a pair, or the content of each of a chat's messages."""
    if isinstance(given, Chat):
        return [message.get("content", "") for message in given.messages]
    return [given] if isinstance(given, str) else list(given)


def as_written(given: TextInput) -> str:
    """Return a text as it is, and a pair or a chat as JSON."""
    if isinstance(given, str):
        return given
    items = given.messages if isinstance(given, Chat) else given
    return repaired(json.dumps(items, ensure_ascii=False, default=str))


def text_content(given: TextInput) -> bytes:
    """Return the bytes that an input's digest covers. A chat has the same however it was stored."""
    if isinstance(given, str):
        return given.encode(errors="backslashreplace")
    items = given.messages if isinstance(given, Chat) else given
    return b"\xff" + json.dumps(items, sort_keys=True, default=str).encode()  # no text begins with that byte


def repaired(text: str) -> str:
    """Return a text with "?" in place of any half of an emoji, which texts that were cut short may end in."""
    return text if text.isascii() else text.encode(errors="replace").decode()


# Checking an input


def read_input(raw: object) -> TextInput | OSError:
    """Return an input as a text, a pair or a chat, or the error that says why it is none of them."""
    if isinstance(raw, Chat):
        whole = _read_text("".join(texts_in(raw)))
        return whole if isinstance(whole, OSError) else raw
    if not isinstance(raw, TextPair):
        return _read_text(raw)
    texts = []
    for which, text in raw._asdict().items():
        checked = _read_text(text)
        if isinstance(checked, OSError):
            return OSError(f"its {which} text {str(checked).removeprefix('it ')}")
        texts.append(checked)
    return TextPair(*texts)


def _read_text(raw: object) -> str | OSError:
    """Return an input as a text, or the error that says why it is none. An error is passed on.

    A file loses the space around its text, as an unquoted cell of a CSV file does. A string stays exact.
    """
    if isinstance(raw, OSError):
        return raw
    too_long = OSError(f"it is over the limit of {MAX_CHARACTERS:,} characters")
    if isinstance(raw, bytes):
        if len(raw) > _MAX_BYTES_PER_CHARACTER * (MAX_CHARACTERS + 1):
            return too_long
        try:
            with without_notes():
                raw = decode_text(raw, "it").strip()
        except InputError:
            return OSError("it is not text in UTF-8, UTF-16 or Windows-1252")
        if "\0" in raw:
            return OSError("it holds binary data, and no text")
    assert isinstance(raw, str)
    if len(raw) > MAX_CHARACTERS:
        return too_long
    if not raw.strip():
        return OSError("it is empty")
    return repaired(raw)  # a tokenizer fails on a lone surrogate


# Making pairs


def pair_of(first: str | Chat, second: str | Chat) -> TextPair | Chat:
    """Return two texts as a pair. If either is a chat, return the one chat of that prompt and its answer."""
    if isinstance(first, str) and isinstance(second, str):
        return TextPair(first, second)
    if any(isinstance(half, str) and not half.strip() for half in (first, second)):
        raise UnreadableInputError("one of its two cells is empty")
    prompt = Chat.of(first).messages
    if isinstance(second, str):
        return Chat((*prompt, {"role": ASSISTANT, "content": second}))
    # In many datasets of preferences, the column of answers holds the whole chat, prompt and all.
    if all(message in second.messages for message in prompt):
        return second
    return Chat((*prompt, *second.messages))


def text_input_of(value: Any) -> Any:
    """Return a Python value as a pair or a chat if it has the form of one, and otherwise as it is."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "OU":
        value = value.tolist()
    if isinstance(value, str):
        return read_chat(value) if spells_messages(value) else value
    if isinstance(value, Mapping):
        return read_chat(value) if is_message(value) else value
    if not isinstance(value, list | tuple):
        return value
    if not value or isinstance(value[0], Mapping):
        return read_chat(value)
    halves = [text_input_of("" if half is None else half) for half in value]
    if len(halves) == 2 and all(isinstance(half, str | Chat) for half in halves):
        return pair_of(*halves)
    return value


# Reading chats


def is_message(value: object) -> bool:
    """Return whether a Python value is a mapping that names a role."""
    return isinstance(value, Mapping) and any(key in value for key in _ROLE_KEYS)


def spells_objects(text: str) -> bool:
    """Return whether a text begins as an object, or a list of them, does in JSON or in Python."""
    return _OPENS_OBJECT.match(text) is not None


def spells_messages(text: str) -> bool:
    """Return whether a text looks like messages in JSON or in Python. It may yet be malformed."""
    if not spells_objects(text):
        return False
    role = _ROLE_KEY if text.lstrip().startswith("[") else _ROLE_OF_OBJECT
    return role.search(text) is not None


def read_chat(stored: Any) -> Chat:
    """Return the chat in a list of messages, or in a text that spells one. Raise UnreadableInputError."""
    if isinstance(stored, str):
        stored = _parse(stored)
    if isinstance(stored, Mapping):
        stored = _messages_of_mapping(stored)
    if stored is not None and not isinstance(stored, list | tuple):
        raise UnreadableInputError("it is not a list of messages")
    if not stored:
        raise UnreadableInputError("it has no messages")
    return Chat(tuple(_read_message(message, number) for number, message in enumerate(stored, 1)))


def _parse(text: str) -> Any:
    """Return the value that a text spells in JSON, or as pandas writes a list or an array to a CSV file."""
    if not text.strip():
        return None
    if len(text) > _WRITTEN_PER_CHARACTER * MAX_CHARACTERS:
        raise UnreadableInputError(f"it is over the limit of {MAX_CHARACTERS:,} characters")
    with suppress(*_PARSING_ERRORS):
        return json.loads(text, strict=False)
    with suppress(*_PARSING_ERRORS):
        with_commas = _STRING_OR_GAP.sub(lambda found: found[1] or "},", text)  # NumPy prints none
        return ast.literal_eval(with_commas.strip())
    raise UnreadableInputError("it is not a whole list of messages, in JSON or as Python prints one")


def _messages_of_mapping(stored: Mapping[str, Any]) -> Sequence[Any]:
    """Return the messages of a mapping, which is one message, or has a list of all their values by key."""
    columns = list(stored.values())
    if not all(isinstance(column, list) for column in columns) or not is_message(stored):
        return [stored]
    if len(set(map(len, columns))) > 1:
        raise UnreadableInputError("its lists of roles and of contents differ in length")
    return [dict(zip(stored, values, strict=True)) for values in zip(*columns, strict=True)]


def _read_message(stored: Any, number: int) -> Message:
    """Return a message with its `role` and `content`. Other keys, such as `tool_calls`, stay as they are."""
    subject = f"its message {number}"
    if not isinstance(stored, Mapping):
        raise UnreadableInputError(f'{subject} is not an object with a "role" and a "content"')
    # Parquet gives each message every key that any has, with null for those that it lacks.
    rest = {str(key): value for key, value in stored.items() if value is not None}
    role = _pop_first(rest, _ROLE_KEYS)
    content = _pop_first(rest, _CONTENT_KEYS)
    if not isinstance(role, str) or not role.strip():
        raise UnreadableInputError(f'{subject} has no "role", such as user or assistant')
    message: Message = {"role": _ROLE_OF_NAME.get(role.strip().lower(), role)}
    if content is not None:
        message["content"] = _content_text(content, subject)
    elif not rest.get("tool_calls"):
        raise UnreadableInputError(f'{subject} has no "content"')
    return message | rest


def _pop_first(message: Message, keys: Sequence[str]) -> Any:
    """Remove and return the value of the first of these keys that a message has, or None if it has none."""
    for key in keys:
        if key in message:
            return message.pop(key)
    return None


def _content_text(content: Any, subject: str) -> str:
    """Return a message's content as one text. It may be a list of parts, each with a `text`."""
    if isinstance(content, str):
        return repaired(content)
    if not isinstance(content, list):
        raise UnreadableInputError(
            f"the content of {subject} is of the type {type(content).__name__}, not text"
        )
    texts: list[Any] = [part.get("text") if isinstance(part, Mapping) else None for part in content]
    if not all(isinstance(text, str) for text in texts):
        raise UnreadableInputError(f"{subject} has a part that is not text, such as an image")
    return repaired("".join(texts))
