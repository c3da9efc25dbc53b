"""Keeps secrets out of records and messages: the password of a URI, and the text of a query."""

import hashlib
import re
from typing import Any

HIDDEN = "***"

_PASSWORD = re.compile(r"(://[^\s/:@]*:)[^\s@]+(?=@)")
_SIGNED = re.compile(r"(?i)([?&;][\w.-]*(?:sig|signature|token|secret|password|key)=)[^\s&;]+")
_LITERAL = re.compile(r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)\"""")
_SHORTEST_SECRET = 4


def without_passwords(text: str) -> str:
    """
    >>> without_passwords("Cannot use s3://me:secret@bucket/log")
    'Cannot use s3://me:***@bucket/log'
    """
    return _SIGNED.sub(rf"\1{HIDDEN}", _PASSWORD.sub(rf"\1{HIDDEN}", text))


def without_literals(message: str, query: str) -> str:
    """Spark's messages quote parts of a query, and any text in it may be a key."""
    for literal in sorted(map("".join, _LITERAL.findall(query)), key=len, reverse=True):
        if len(literal) >= _SHORTEST_SECRET:
            for spelling in (literal, literal.encode().hex().upper()):
                message = message.replace(spelling, HIDDEN)
    return message


def redacted(tree: Any, key: str = "") -> Any:
    """A config's tree, fit for a record. A query becomes a digest, which shows when it changes."""
    if isinstance(tree, dict):
        return {name: redacted(value, name) for name, value in tree.items()}
    if isinstance(tree, str) and key == "query":
        return f"{HIDDEN} sha256:{hashlib.sha256(tree.encode()).hexdigest()[:12]}"
    return without_passwords(tree) if isinstance(tree, str) else tree


def restored(recorded: Any, today: Any) -> Any:
    """A recorded tree, in which today's values stand for those that `redacted` hid."""
    if isinstance(recorded, dict):
        today = today if isinstance(today, dict) else {}
        return {name: restored(value, today.get(name)) for name, value in recorded.items()}
    return today if isinstance(recorded, str) and HIDDEN in recorded else recorded
