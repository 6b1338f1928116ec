"""What each generated page has on it."""

import inspect
from pathlib import Path
from types import ModuleType
from typing import get_args

from mqcluster.protocol import errors, limits
from mqcluster.protocol.net.handshake import CallerProof, Challenge, Hello, ServerProof
from mqcluster.protocol.requests.base import reply_type
from mqcluster.protocol.requests.catalog import REQUESTS
from mqcluster.protocol.requests.lookups import TracedMessage
from mqcluster.protocol.schema import tag_of
from mqcluster.replication.raft.messages import PeerMessage
from mqcluster.scheduler.state import format_constants
from mqcluster.scheduler.state.applying import FEW_ROWS, Bound, declared_commands
from tools.format_tables.comments import comments_by_name
from tools.format_tables.page import Page, as_json
from tools.format_tables.servers import servers_by_request
from tools.format_tables.state_tables import TABLES_BY_SUBJECT, row_types

FOLDER = Path(__file__).parents[2] / "docs" / "internals"


def _ours(declarations: list[type]) -> list[type]:
    """Return the product's declarations in order of tag. Tests declare some of their own."""
    return sorted([each for each in declarations if each.__module__.startswith("mqcluster.")], key=tag_of)


def commands_page() -> str:
    page = Page(
        "Log commands",
        "Every command that [an entry](formats.md#entries-of-commands) can hold. A result goes to whoever proposed the "
        "command, and is not in the log. The bound is [the most that it may cost](architecture.md#decisions).",
    )
    commands = _ours(declared_commands())
    rows = [
        (
            str(tag_of(command)),
            page.type_of(command),
            str(command.feature_level),
            _in_words(command.bound),
            page.type_of(command.result_type()),
        )
        for command in commands
    ]
    page.add_table(("Tag", "Command", "Feature level", "Bound", "Result"), rows)
    page.add("## Commands")
    for command in commands:
        page.add_declaration(command)
    return page.finish()


def _in_words(bound: Bound) -> str:
    return "a few rows" if bound == FEW_ROWS else f"{bound.items:,} {bound.counted_in}"


def state_page() -> str:
    page = Page(
        "State tables",
        "Every table of [the state store](formats.md#the-state-store). A key is the prefix and then the parts that are "
        "listed, with nothing between them. Its integers are big-endian, its text is UTF-8, and 0 is a zero byte.",
    )
    types = row_types()
    for subject, tables in TABLES_BY_SUBJECT.items():
        page.add(f"## {subject}")
        rows = [
            ("`" + prefix.decode().replace("\0", "\\0") + "`", text.key, page.type_of(types[prefix]), text.holds)
            for prefix, text in tables.items()
        ]
        page.add_table(("Prefix", "Rest of the key", "Row", "Holds"), rows)
    return page.finish("Rows")


def requests_page() -> str:
    page = Page(
        "Requests and replies",
        "Every request that [a connection](formats.md#the-wire) can carry, with its reply, and the frames of the "
        "handshake. The user needs the right on each topic that the request concerns. If the reply to a request that "
        'writes is lost, its outcome is unknown. "Rows of T" is a [Rows](#rows) whose items have the type T.',
    )
    requests = _ours(list(REQUESTS.values()))
    servers = servers_by_request()
    rows = [
        (
            str(tag_of(request)),
            page.type_of(request),
            page.type_of(reply_type(request)),
            ", ".join(sorted(servers[request])),
            request.right,
            "yes" if request.writes else "no",
            str(request.feature_level),
        )
        for request in requests
    ]
    page.add_table(("Tag", "Request", "Reply", "Sent to", "Right", "Writes", "Feature level"), rows)
    page.add("## The handshake")
    for frame in (Hello, Challenge, CallerProof, ServerProof):
        page.add_declaration(frame)
    page.add("## Requests")
    for request in requests:
        page.add_declaration(request)
    page.add("## Errors and blobs")
    page.add_declaration(errors.PackedError)
    page.add_declaration(TracedMessage)
    return page.finish("Replies and parts")


def replica_messages_page() -> str:
    page = Page("Messages between replicas", "Every message of [a Raft link](formats.md#raft-links).")
    messages = _ours(list(get_args(PeerMessage)))
    rows = [(str(tag_of(message)), page.type_of(message), str(message.feature_level)) for message in messages]
    page.add_table(("Tag", "Message", "Feature level"), rows)
    page.add("## Messages")
    for message in messages:
        page.add_declaration(message)
    return page.finish()


def constants_page() -> str:
    page = Page("Constants, limits and errors", "The numbers and names that [the formats](formats.md) rest on.")
    page.add("## Format constants")
    page.add("Each decides what an entry does to the state, so none may ever change.")
    _add_constants(page, format_constants)
    page.add("## Limits")
    page.add("Clients and brokers both enforce these.")
    _add_constants(page, limits)
    page.add("## Errors")
    page.add("On the wire, an error's code is its name.")
    classes = [each for each in vars(errors).values() if isinstance(each, type) and issubclass(each, errors.Error)]
    rows = [
        (f"`{error.__name__}`", f"`{error.__bases__[0].__name__}`", " ".join((inspect.getdoc(error) or "").split()))
        for error in classes
        if error is not errors.Error
    ]
    page.add_table(("Name", "A kind of", "Meaning"), rows)
    return page.finish()


def _add_constants(page: Page, module: ModuleType) -> None:
    rows = [
        (f"`{name}`", f"`{as_json(getattr(module, name))}`", note)
        for name, note in comments_by_name(module).items()
        if not name.startswith("_") and name not in ("KIB", "MIB")
    ]
    page.add_table(("Name", "Value", "Note"), rows)


PAGES = {
    "format-commands.md": commands_page,
    "format-state.md": state_page,
    "format-requests.md": requests_page,
    "format-replica-messages.md": replica_messages_page,
    "format-constants.md": constants_page,
}
