"""The hooks of `mqcluster worker`: a program's context managers around each process and each message."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AsyncExitStack, ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

from mqcluster.cli.worker.user_code import load_object, reporting_failure
from mqcluster.client.message import Message
from mqcluster.protocol.errors import InvalidRequest

_HOOK_NAMES = ("around_process", "around_message", "around_async_message")

Handler = Callable[[Message], Any]


@contextmanager
def process_hooks(names: Sequence[str]) -> Iterator[list[Any]]:
    """Load each `--hooks`, and be inside its `around_process` for the block. Each is entered before the next loads."""
    loaded = []
    with ExitStack() as stack:
        for name in names:
            hooks = load_object(name)
            if not any(hasattr(hooks, hook) for hook in _HOOK_NAMES):
                raise InvalidRequest(f"{name} has no hooks. Give it one of these functions: {', '.join(_HOOK_NAMES)}.")
            if hasattr(hooks, "around_process"):
                with reporting_failure(f"around_process of {name}"):
                    stack.enter_context(hooks.around_process())
            loaded.append(hooks)
        yield loaded


def tracing_hooks(group: str) -> list[Any]:
    """Return the hook that continues each message's trace, if the program has imported tracing."""
    if "mqcluster.tracing.instrumentation" not in sys.modules:
        return []
    from mqcluster.tracing.instrumentation import processing

    return [SimpleNamespace(around_message=partial(processing, group=group))]


def with_message_hooks(handler: Handler, all_hooks: Sequence[Any], *, is_async: bool) -> Handler:
    """Return a handler that runs `handler` inside each hook, the first outermost."""
    if not any(hasattr(hooks, "around_message") or hasattr(hooks, "around_async_message") for hooks in all_hooks):
        return handler

    def hooked(message: Message) -> Any:
        with ExitStack() as stack:
            for hooks in all_hooks:
                if hasattr(hooks, "around_message"):
                    stack.enter_context(hooks.around_message(message))
            return handler(message)

    async def hooked_async(message: Message) -> None:
        async with AsyncExitStack() as stack:
            for hooks in all_hooks:
                if hasattr(hooks, "around_async_message"):
                    await stack.enter_async_context(hooks.around_async_message(message))
                elif hasattr(hooks, "around_message"):
                    stack.enter_context(hooks.around_message(message))
            await handler(message)

    return hooked_async if is_async else hooked
