"""Loading the handler and the hooks that a command line names."""

import inspect
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from mqcluster.protocol.errors import InvalidRequest, Refused


@contextmanager
def reporting_failure(what: str) -> Iterator[None]:
    """Show the traceback of what the program's own code raises, and turn it into an error of the command."""
    try:
        yield
    except Exception:  # noqa: BLE001 - it is the program's own
        traceback.print_exc()
        raise Refused(f"{what} failed, as shown above.") from None


def load_object(name: str) -> Any:
    """Return what MODULE or MODULE:ATTRIBUTE names. The module is looked for in the working directory first."""
    if not re.fullmatch(r"\w[\w.]*(:[\w.]+)?", name):
        raise InvalidRequest(f"{name!r:.100} does not name a module. Write MODULE or MODULE:OBJECT, as in shop.hooks.")
    module, _, attribute = name.partition(":")
    found: Any = _import(module)
    for part in attribute.split(".") if attribute else ():
        if not hasattr(found, part):
            raise InvalidRequest(f"module {module!r} has no function {attribute!r}. Check the name after the colon.")
        found = getattr(found, part)
    return found


def _import(module: str) -> Any:
    if sys.path[:1] != [os.getcwd()]:
        sys.path.insert(0, os.getcwd())
    with reporting_failure(f"importing {module}"):
        try:
            return import_module(module)
        except ModuleNotFoundError as error:
            if not f"{module}.".startswith(f"{error.name}."):
                raise
    raise InvalidRequest(f"there is no module {module!r}. Run this in its directory, or install it.")


def load_handler(name: str) -> Callable[..., Any]:
    if not re.fullmatch(r"[\w.]+:[\w.]+", name):
        raise InvalidRequest(
            f"{name!r:.100} does not name a handler. Write MODULE:FUNCTION, as in shop.billing:handle."
        )
    function: Callable[..., Any] = load_object(name)
    if not callable(function) or _required_parameters(function) > 2 or not inspect.signature(function).parameters:
        raise InvalidRequest(f"{name} must be a function of a message, or of a message and a client.")
    return function


def is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def wants_client(function: Callable[..., Any]) -> bool:
    return _required_parameters(function) == 2 or list(inspect.signature(function).parameters)[1:2] == ["client"]


def _required_parameters(function: Callable[..., Any]) -> int:
    parameters = inspect.signature(function).parameters.values()
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return sum(each.default is each.empty and each.kind not in variadic for each in parameters)
