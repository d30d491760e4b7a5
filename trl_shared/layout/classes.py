"""Names a container's class in a schema, and finds it again without importing anything (G9)."""

from collections.abc import Iterable, Iterator
from typing import Any

# The class that this process last wrote under each name, as a name can be defined twice.
_written: dict[str, type] = {}


class UnknownClass(TypeError):
    pass


def remember_class(cls: type) -> str:
    _written[class_name(cls)] = cls
    return class_name(cls)


def find_class(name: str, registered: Iterable[Any]) -> type:
    """Only named tuples and `registered` classes can be found."""
    if name in _written:
        return _written[name]
    for cls in (*registered, *_named_tuples(tuple)):
        if isinstance(cls, type) and class_name(cls) == name:
            return cls
    raise UnknownClass(f"this buffer's rows hold the class {name!r}; import or define it first")


def is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_make")


def class_name(cls: type) -> str:
    # A spawned child knows the main script by another name.
    module = "__main__" if cls.__module__ == "__mp_main__" else cls.__module__
    return f"{module}:{cls.__qualname__}"


def _named_tuples(base: type) -> Iterator[type]:
    subclasses: list[type] = type.__subclasses__(base)
    for cls in reversed(subclasses):
        if is_named_tuple(cls):
            yield cls
            yield from _named_tuples(cls)
