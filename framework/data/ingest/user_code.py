"""Imports the user's generators and transforms, and hashes their code so that the cache detects changes."""

import dis
import functools
import importlib.util
import inspect
import pickle
import pkgutil
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import xxhash

from framework.errors import UserError
from framework.files import compute_digest

_LIBRARY_DIRECTORIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
# Generated for an annotated class since Python 3.14. The closure holds the class namespace, which has the
# line number of the class and a lazily filled annotation cache; neither is a change of code.
_ANNOTATION_FUNCTIONS = ("__annotate__", "__annotate_func__")


def resolve_function(key: str, function: Any) -> Callable[..., Any]:
    """Returns `function` if it is callable, or else imports it by dotted name. `key` is the setting."""
    if callable(function):
        return function
    # A console script, unlike `python train.py`, does not search the working directory.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        resolved = pkgutil.resolve_name(function)
    except Exception as error:
        raise UserError(f"{key}: cannot import {function!r} ({error!r}). Give module.function.") from error
    if not callable(resolved):
        raise UserError(f"{key}: {function!r} is not a function. Give module.function.")
    return resolved


def compute_code_digest(function: Any, *arguments: Any) -> str:
    """Returns a hash of the function's source, `arguments`, and the helpers and values that it refers to.

    Library code is hashed by name only.
    """
    function_module = getattr(getattr(function, "func", function), "__module__", None)
    visited: dict[int, Any] = {}  # keeps the objects alive, so that no id is reused

    def is_library_module(name: str | None) -> bool:
        if name is None or name == function_module:
            return False
        file = getattr(sys.modules.get(name), "__file__", None) or ""
        return name.partition(".")[0] in sys.stdlib_module_names or file.startswith(_LIBRARY_DIRECTORIES)

    def find_module_attributes(values: list[Any], names: list[str]) -> dict[str, Any]:
        """Returns the values that a function could access as `module.name` in the user's own modules."""
        attributes: dict[str, Any] = {}
        while values:
            module = values.pop()
            if isinstance(module, ModuleType) and not is_library_module(module.__name__):
                for name in vars(module).keys() & names:
                    if (key := f"{module.__name__}.{name}") not in attributes:
                        attributes[key] = vars(module)[name]
                        values.append(attributes[key])
        return attributes

    def describe_value(value: Any) -> Any:
        """Returns a JSON-serialisable description of `value` that is the same in every process."""
        if isinstance(value, str | bytes | int | float | None):
            return ascii(value)
        if isinstance(value, list | tuple):
            return [describe_value(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(compute_digest(describe_value(item)) for item in value)
        if isinstance(value, Mapping):
            return sorted(
                compute_digest(describe_value(key), describe_value(item)) for key, item in value.items()
            )
        if isinstance(value, CodeType):
            return [value.co_code.hex(), describe_value(value.co_consts), value.co_names]
        if isinstance(value, functools.partial):
            return describe_value([value.func, value.args, value.keywords])
        if isinstance(value, MethodType):
            return describe_value([value.__func__, value.__self__])
        if isinstance(value, ModuleType):
            return value.__name__ if is_library_module(value.__name__) else _get_source(value)
        if id(value) in visited:
            return "seen"
        visited[id(value)] = value
        if isinstance(value, FunctionType | type) and is_library_module(value.__module__):
            return f"{value.__module__}.{value.__qualname__}"
        if isinstance(value, FunctionType):
            names = sorted({name for code in _iterate_code_objects(value.__code__) for name in code.co_names})
            references = {name: value.__globals__.get(name) for name in names}
            references |= find_module_attributes(
                [*references.values(), *_iterate_imported_modules(value)], names
            )
            closure = [cell.cell_contents for cell in value.__closure__ or ()]
            # Two lambdas on one line have the same source, so a lambda is described by its bytecode.
            source = value.__name__ != "<lambda>" and _get_source(value)
            return describe_value(
                [source or value.__code__, value.__defaults__, value.__kwdefaults__, closure, references]
            )
        if isinstance(value, type):
            methods = [
                member
                for name, member in vars(value).items()
                if isinstance(member, FunctionType) and name not in _ANNOTATION_FUNCTIONS
            ]
            return describe_value([_get_source(value), methods, value.__bases__])
        if hasattr(value, "__wrapped__"):
            return describe_value(value.__wrapped__)
        if not is_library_module(type(value).__module__) and hasattr(value, "__dict__"):
            return describe_value([type(value), vars(value)])
        try:
            return xxhash.xxh3_128_hexdigest(pickle.dumps(value, protocol=5))
        except (pickle.PicklingError, TypeError, AttributeError):  # such as an open file or a lock
            return type(value).__qualname__

    return compute_digest(describe_value([function, arguments]))


def _get_source(value: Any) -> str | None:
    try:
        return inspect.getsource(value)
    except (OSError, TypeError):  # defined in an interactive session
        return None


def _iterate_code_objects(code: CodeType) -> Iterator[CodeType]:
    """Yields `code` and every code object nested in it."""
    yield code
    for item in code.co_consts:
        if isinstance(item, CodeType):
            yield from _iterate_code_objects(item)


def _iterate_imported_modules(function: FunctionType) -> Iterator[ModuleType]:
    """Imports and yields the user's modules that import statements inside `function` name."""
    for code in _iterate_code_objects(function.__code__):
        instructions = [item for item in dis.get_instructions(code) if item.opname != "EXTENDED_ARG"]
        # The two instructions before IMPORT_NAME load the `level` and `fromlist` arguments of `__import__`.
        for level, fromlist, instruction in zip(
            instructions, instructions[1:], instructions[2:], strict=False
        ):
            if instruction.opname == "IMPORT_NAME":
                with suppress(Exception):  # the function raises the error itself if it runs this import
                    if level.argval or not _is_installed_library(instruction.argval):
                        yield importlib.__import__(
                            instruction.argval,
                            function.__globals__,
                            None,
                            fromlist.argval or (),
                            level.argval,
                        )


def _is_installed_library(module_name: str) -> bool:
    """Returns whether the module is in a library directory.

    It does not import the module, since a function may defer an import because it is slow.
    """
    spec = importlib.util.find_spec(module_name.partition(".")[0])
    return spec is not None and (spec.origin or "").startswith(_LIBRARY_DIRECTORIES)
