"""What a log command is, and how one finds the function that applies it.

To add a command, declare a subclass of `Command` with a tag that was never used and a `bound`, and write a method for
it, marked `@applies`, on one of the parts of the `Machine`.
"""

from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, ClassVar, Generic, NamedTuple, TypeVar, get_args, get_type_hints

from msgspec import Meta

from mqcluster.protocol.codec import Buffer, decode, encode
from mqcluster.protocol.errors import LimitExceeded
from mqcluster.protocol.schema import Struct, from_plain, tag_of, to_plain

Result = TypeVar("Result", covariant=True)
Method = TypeVar("Method", bound=Callable[..., Any])

# A bound may never be narrowed, since an entry that is in a log must still decode.
MessageId = Annotated[int, Meta(ge=0)]  # the address in the log at which the message was first stored


# A broker does nothing else while it applies a command. So none may state a higher bound than this.
HIGHEST_BOUND = 4096


class Bound(NamedTuple):
    """The most that applying one command may cost, in items. An item is a few reads and writes of rows."""

    items: int
    counted_in: str  # what the items are, in the plural


FEW_ROWS = Bound(1, "")


class Command(Struct, Generic[Result]):
    """A change to the replicated state. `Command[int]` is one whose result is an int."""

    is_traced: ClassVar[bool] = False  # whether it can say something of a message's fate
    bound: ClassVar[Bound]

    def cost(self) -> int:
        """Return how many items applying this takes. One whose fields do not tell is charged its whole bound."""
        return self.bound.items

    def checked_cost(self) -> int:
        """Return the cost of a command that is about to be proposed, or refuse it. Applying never checks a bound."""
        cost = self.cost()
        if cost > self.bound.items:
            raise LimitExceeded(
                f"a {type(self).__name__} command would cover {cost:,} {self.bound.counted_in}, over the limit of "
                f"{self.bound.items:,}. Ask for less at a time."
            )
        return cost

    def needs_indexing(self) -> bool:
        """Tell whether the look-up index has to read this command."""
        return self.is_traced

    def encode(self) -> bytes:
        """Refuse a command that breaks its declaration. In the log, it would stop every broker."""
        plain = to_plain(self)
        from_plain(plain, type(self))
        return encode(plain)

    @classmethod
    def result_type(cls) -> type[Result]:
        declared: Any = cls
        result: type[Result] = get_args(declared.__orig_bases__[0])[0]
        return result


def declared_commands() -> list[type[Command[Any]]]:
    return Command.__subclasses__()


@cache
def _declaration(tag: int) -> type[Command[Any]]:
    (declaration,) = [each for each in declared_commands() if tag_of(each) == tag]
    return declaration


def decode_command(data: Buffer) -> Command[Any]:
    plain = decode(data)
    return from_plain(plain, _declaration(plain[0]))


def applies(method: Method) -> Method:
    """Mark a method as the one that applies the type of its `command` parameter.

    It refuses by raising `Refused`, before it changes anything. One that may take long is a generator, and yields
    between bounded pieces of its work.
    """
    declared = get_type_hints(method)["command"]
    vars(method)["applied_command"] = getattr(declared, "__origin__", declared)
    return method


def apply_functions(parts: list[object]) -> dict[type, Callable[..., Any]]:
    """Return the marked methods of these objects, by the type of command that each applies."""
    functions: dict[type, Callable[..., Any]] = {}
    for part in parts:
        for name, member in vars(type(part)).items():
            if (declaration := getattr(member, "applied_command", None)) is not None:
                assert declaration not in functions, f"{declaration.__name__} has two apply functions"
                functions[declaration] = getattr(part, name)
    return functions
