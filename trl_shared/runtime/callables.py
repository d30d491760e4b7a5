"""Looks inside users' functions without calling them."""

import contextlib
import dis
import functools
import hashlib
import os
import sys
from collections.abc import Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType
from typing import Any

_PLAIN = str, bytes, int, float, type(None), os.PathLike


def references(function: Any) -> Iterator[Any]:
    """Its code, constants and names, and the values of its arguments, closure and globals.

    It follows the functions that are in the same module, and no library's.
    """
    pending, seen, module = [function], {}, None
    while pending:
        yield (item := pending.pop())
        if isinstance(item, _PLAIN) or id(item) in seen:
            continue
        seen[id(item)] = item  # kept, so that its id is not used again
        if isinstance(item, FunctionType):
            module = module or item.__module__
        pending += _parts(item, module)


def _parts(item: Any, module: str | None) -> list[Any]:
    if isinstance(item, functools.partial):
        return [item.func, item.args, *item.keywords.items()]
    if isinstance(item, MethodType):
        return [item.__func__]
    if isinstance(item, FunctionType) and item.__module__ == module:
        return [
            item.__code__,
            item.__defaults__,
            *(item.__kwdefaults__ or {}).items(),
            *_inputs(item),
        ]
    if isinstance(item, CodeType):
        return [item.co_code, item.co_names, item.co_consts]
    return list(item) if type(item) is tuple else []


def _inputs(function: FunctionType) -> Iterator[Any]:
    """The outer variables that it reads. Those that it assigns, such as counts, are no inputs."""
    steps = list(_instructions(function.__code__))
    assigned = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    for step in steps:
        if step.opname == "LOAD_GLOBAL" and step.argval not in assigned:
            yield function.__globals__.get(step.argval)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if name not in assigned:
            with contextlib.suppress(ValueError):  # the variable has no value yet
                yield cell.cell_contents


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def fingerprint(function: Any) -> str:
    """The same in every process, for the same code with the same plain values."""
    digest = hashlib.sha256()
    for item in references(function):
        if isinstance(item, _PLAIN):
            digest.update(
                ascii(os.fspath(item) if isinstance(item, os.PathLike) else item).encode()
            )
        elif isinstance(item, FunctionType | BuiltinFunctionType | type):
            digest.update(item.__name__.encode())
    return f"{sys.implementation.cache_tag} {digest.hexdigest()}"


def are_known_to_differ(one: str, other: str) -> bool:
    """Two Pythons compile one function differently, so their fingerprints prove nothing."""
    return one != other and one.split()[:1] == other.split()[:1]
