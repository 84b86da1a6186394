"""``typing`` for the modules that every launch imports, to which it would add a tenth."""

from collections import namedtuple

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Literal, NamedTuple, NoReturn, ParamSpec, Protocol, TypeVar
else:

    class Any(list):  # as a list, it can stand for the parameters of a Callable
        args = kwargs = None

    class _WithFields(type):
        def __new__(cls, name, bases, body):
            fields = type(name, (), body).__annotations__
            base = namedtuple(name, fields, defaults=[body.pop(it) for it in fields if it in body])
            return type(name, (base,), body | {"__slots__": ()})

    NamedTuple, Protocol = type.__new__(_WithFields, "NamedTuple", (), {}), object
    Literal, NoReturn, TypeVar, ParamSpec = Any, Any, lambda _: Any, lambda _: Any()
