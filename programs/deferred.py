"""A value that is computed, and unpickled, only when it is first needed."""

import pickle
from collections.abc import Callable
from functools import cached_property, partial
from typing import Generic, TypeVar

_Value = TypeVar("_Value")


def _identity(value: _Value) -> _Value:
    return value


def _call_pickled(pickled: bytes) -> object:
    return pickle.loads(pickled)()


class Deferred(Generic[_Value]):
    """Holds a function of no arguments, and calls it at most once.

    A kernel keeps its IR in this way. Few callers ask for that, and reading IR back takes longer
    than loading the kernel's machine code.
    """

    def __init__(self, compute: Callable[[], _Value]) -> None:
        self._compute = compute

    @classmethod
    def of(cls, value: _Value) -> "Deferred[_Value]":
        return cls(partial(_identity, value))

    @cached_property
    def value(self) -> _Value:
        return self._compute()

    def __reduce__(self) -> tuple[object, ...]:
        is_pickled = isinstance(self._compute, partial) and self._compute.func is _call_pickled
        compute = (
            self._compute if is_pickled else partial(_call_pickled, pickle.dumps(self._compute))
        )
        return Deferred, (compute,)
