"""Adds the results of blocks in an order that only their numbers decide."""

from collections.abc import Iterable
from typing import Any


def add(left: Any, right: Any) -> Any:
    """`+`, taken through dicts and tuples. None adds nothing."""
    if left is None or right is None:
        return right if left is None else left
    if isinstance(left, dict):
        return {key: add(left.get(key), right.get(key)) for key in left | right}
    if isinstance(left, tuple):
        sums = [add(a, b) for a, b in zip(left, right, strict=True)]
        return getattr(left, "_make", tuple)(sums)
    return left + right


def tree_sum(numbered: Iterable[tuple[int, Any]]) -> tuple[int, Any]:
    """Add values, given by ascending number, along the binary tree of those numbers.

    Any aligned range of numbers is a subtree, so summing such ranges first changes no rounding.
    The sum comes with the first number.
    """
    stack: list[tuple[int, Any]] = []

    def join() -> None:
        right = stack.pop()[1]
        stack[-1] = (stack[-1][0], add(stack[-1][1], right))

    for number, value in numbered:
        while len(stack) > 1 and stack[-2][0] ^ stack[-1][0] < stack[-1][0] ^ number:
            join()
        stack.append((number, value))
    while len(stack) > 1:
        join()
    return stack[0] if stack else (-1, None)
