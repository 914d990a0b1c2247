"""Noticing that a user's method has been edited, so that a run never shows its old answers as new ones."""

import hashlib
import re
import sys
from collections.abc import Mapping
from functools import cached_property, partial
from inspect import getattr_static
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from madlib.runs.digests import digest

LIBRARY_FOLDERS = ("site-packages", "dist-packages")
MOST_PARAMETERS = 10**8  # of a torch module whose weights are read


def version(thing: object) -> str:
    """A digest of an object's attributes, and of the user's own code that it runs, with the values that code names."""
    return digest(_described(thing, set(), is_root=True))


def _described(value: Any, seen: set[int], is_root: bool = False) -> Any:
    if isinstance(value, str | bytes | int | float | complex | range | None):
        return repr(value)
    if id(value) in seen:
        return "itself"
    describe = partial(_described, seen=seen | {id(value)})

    if isinstance(value, Mapping):
        return [[describe(key), describe(item)] for key, item in value.items()]
    if isinstance(value, list | tuple):
        return list(map(describe, value))
    if isinstance(value, set | frozenset):
        return sorted(repr(describe(item)) for item in value)
    if isinstance(value, CodeType):  # not its file or line numbers, which change whenever a notebook's cell is run
        return describe([value.co_code, value.co_consts, value.co_names])
    if isinstance(value, FunctionType) and _is_users(value):
        named = {name: value.__globals__[name] for name in _names(value.__code__) if name in value.__globals__}
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return describe([value.__code__, value.__defaults__, value.__kwdefaults__, cells, named])
    if isinstance(value, type):
        own = [vars(base) for base in value.__mro__ if _is_users(base)]
        members = [{name: item for name, item in each.items() if _is_behaviour(name, item)} for each in own]
        return [value.__name__, describe(members)]
    if isinstance(value, partial):
        return describe([value.func, value.args, value.keywords])
    if isinstance(value, MethodType):
        return describe([value.__func__, value.__self__])
    if isinstance(value, property | cached_property):
        return describe(value.fget if isinstance(value, property) else value.func)
    if getattr_static(value, "__wrapped__", None):  # as by lru_cache or staticmethod
        return describe(value.__wrapped__)
    if is_root or _is_users(type(value)):
        state = object.__getstate__(value)  # its attributes, also those in slots
        return describe([type(value), sorted(state.items()) if isinstance(state, dict) else state])
    return _library_object(value)


def _library_object(value: Any) -> Any:
    if isinstance(value, ModuleType):
        return value.__name__
    if hasattr(value, "state_dict") and hasattr(value, "parameters"):  # such as a probe, or else a whole model
        is_small = sum(weight.numel() for weight in value.parameters()) <= MOST_PARAMETERS
        return [_library_object(tensor) for tensor in value.state_dict().values()] if is_small else repr(value)
    if hasattr(value, "detach"):
        value = value.detach().cpu().double()
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        return repr(array.tolist()) if array.dtype == object else hashlib.sha256(array.tobytes()).hexdigest()
    return re.sub(r" at 0x\w+", "", repr(value))


def _names(code: CodeType) -> list[str]:
    inner = (name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names(constant))
    return [*code.co_names, *inner]


def _is_behaviour(name: str, member: object) -> bool:
    """Whether a class's member is the user's, and not bookkeeping such as `__module__`."""
    return not name.startswith("__") or isinstance(member, FunctionType)


def _is_users(thing: type | FunctionType) -> bool:
    package = (thing.__module__ or "").partition(".")[0]
    file = getattr(sys.modules.get(thing.__module__), "__file__", None) or ""
    if package == "madlib" or package in sys.stdlib_module_names:
        return False
    return package == "__main__" or not any(folder in file for folder in LIBRARY_FOLDERS)
