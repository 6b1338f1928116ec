"""SQL-92 conditions over a message's properties and `TAGS`, with three-valued logic (None is unknown)."""

import operator
import re
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from lark import Lark, Token, Tree, UnexpectedInput

from mqcluster.protocol.errors import InvalidRequest, LimitExceeded

MAX_DEPTH = 32

_GRAMMAR = r"""
    ?start: any
    ?any: all (_OR all)*
    ?all: negation (_AND negation)*
    ?negation: _NOT negation -> negate
        | _OPEN any _CLOSE
        | value COMPARE value -> compare
        | value _IS _NULL -> is_null
        | value _IS _NOT _NULL -> not_is_null
        | value _BETWEEN value _AND value -> between
        | value _NOT _BETWEEN value _AND value -> not_between
        | value _IN _OPEN value (_COMMA value)* _CLOSE -> among
        | value _NOT _IN _OPEN value (_COMMA value)* _CLOSE -> not_among
        | value _LIKE STRING (_ESCAPE STRING)? -> like
        | value _NOT _LIKE STRING (_ESCAPE STRING)? -> not_like
    ?value: NAME | QUOTED_NAME | STRING | NUMBER

    _OR: "OR"i
    _AND: "AND"i
    _NOT: "NOT"i
    _IS: "IS"i
    _NULL: "NULL"i
    _BETWEEN: "BETWEEN"i
    _IN: "IN"i
    _LIKE: "LIKE"i
    _ESCAPE: "ESCAPE"i
    _OPEN: "("
    _CLOSE: ")"
    _COMMA: ","
    COMPARE: "<>" | "!=" | "<=" | ">=" | "=" | "<" | ">"
    NAME: /(?!(true|false)(?![\w.]))[^\W\d][\w.]*/i
    QUOTED_NAME: /"([^"]|"")+"/
    STRING: /'([^']|'')*'/
    NUMBER: /[+-]?([0-9]+l|([0-9]+(\.[0-9]*)?|\.[0-9]+)(e[+-]?[0-9]+)?)(?![\w.])/i
    %ignore /\s+/
"""
# Text that counts as a number. The group matches a whole number, which is compared exactly.
_NUMBER = re.compile(r"\s*[+-]?(?:([0-9]{1,30})|(?:[0-9]++\.?+[0-9]*+|\.[0-9]++)(?:[eE][+-]?[0-9]++)?)\s*", re.ASCII)
_OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "=": operator.eq,
    "<>": operator.ne,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}

Properties = Mapping[str, str]
# These are functions of a message's tag and properties. A condition is compiled to nested closures, for speed.
Condition = Callable[[str | None, Properties], bool | None]
_Text = Callable[[str | None, Properties], str | None]
_Number = Callable[[str | None, Properties], float | None]


@cache
def _parser() -> Lark:
    return Lark(_GRAMMAR, parser="lalr", lexer="basic")


def _parse(text: str) -> tuple[list[Token], Tree[Any]]:
    try:
        return list(_parser().lex(text)), _parser().parse(text)
    except UnexpectedInput as error:
        ended = getattr(getattr(error, "token", None), "type", "") == "$END"
        place = "it ends too soon" if ended else f"{text[error.pos_in_stream :][:30]!r} is not expected"
        raise InvalidRequest(
            f"the filter {text!r:.200} is not valid: {place}. Use properties, TAGS, numbers and 'text' with "
            "AND OR NOT ( ) = <> != < <= > >= BETWEEN IN LIKE IS [NOT] NULL."
        ) from None


def compile_sql(text: str) -> tuple[str, Condition]:
    """Return the condition's canonical spelling, and a function of (tag, properties) that evaluates it."""
    tokens, tree = _parse(text)
    depth = 0
    for token in tokens:
        if token.type == "_OPEN":
            depth += 1
            _check_depth(depth)
        elif token.type == "_CLOSE":
            depth -= 1
    # The types of the keywords start with an underscore.
    spelling = " ".join(token.upper() if token.type.startswith("_") else token for token in tokens)
    return spelling, _condition(tree, 0)


def property_names(text: str) -> frozenset[str]:
    """Return the names that a condition reads."""
    tokens, _ = _parse(text)
    return frozenset(_name(token) for token in tokens if token.type in ("NAME", "QUOTED_NAME"))


def with_exact_names(text: str) -> str:
    """Return the condition as RocketMQ reads it: only `TAGS` is the tag, and `tags` is a property like any other."""
    tokens, _ = _parse(text)
    for token in reversed(tokens):
        if _is_tag(token) and token != "TAGS":
            text = f'{text[: token.start_pos]}"{token}"{text[token.end_pos :]}'
    return text


def _is_tag(token: Token) -> bool:
    return token.type == "NAME" and token.upper() == "TAGS"


def _name(token: Token) -> str:
    return str(token) if token.type == "NAME" else _unquote(token)


def _check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise LimitExceeded(f"the filter is nested more than {MAX_DEPTH} deep. Flatten it.")


def _condition(node: Tree[Any], negations: int) -> Condition:
    """Compile a node of the parse tree, which is under this many NOTs."""
    kind = str(node.data)
    parts = node.children
    if kind == "negate":
        _check_depth(negations + 1)
        return _negate(_condition(parts[0], negations + 1))
    if kind in ("any", "all"):
        return _combine([_condition(part, negations) for part in parts], decisive=kind == "any")
    predicate = _PREDICATES[kind.removeprefix("not_")](*parts)
    return _negate(predicate) if kind.startswith("not_") else predicate


def _negate(condition: Condition) -> Condition:
    def negated(tag: str | None, properties: Properties) -> bool | None:
        truth = condition(tag, properties)
        return None if truth is None else not truth

    return negated


def _combine(conditions: list[Condition], *, decisive: bool) -> Condition:
    """Join conditions with OR if `decisive` is True, and with AND if it is False. One that has that value decides."""

    def combined(tag: str | None, properties: Properties) -> bool | None:
        result: bool | None = not decisive
        for condition in conditions:
            truth = condition(tag, properties)
            if truth is decisive:
                return decisive
            if truth is None:
                result = None
        return result

    return combined


def _to_number(text: str | None) -> float | None:
    match = None if text is None else _NUMBER.fullmatch(text)
    if match is None:
        return None
    return int(match[0]) if match[1] else float(match[0])


def _unquote(token: Token) -> str:
    quote = token[0]
    return token[1:-1].replace(quote * 2, quote)


def _literal(token: Token) -> str | None:
    """Return the text of a string or a number, or None for a name."""
    if token.type == "STRING":
        return _unquote(token)
    return token.rstrip("lL") if token.type == "NUMBER" else None  # Java writes a long as 10L


def _as_number(token: Token) -> _Number:
    if (literal := _literal(token)) is not None:
        number = _to_number(literal)
        return lambda tag, properties: number
    text_of = _as_text(token)
    return lambda tag, properties: _to_number(text_of(tag, properties))


def _as_text(token: Token) -> _Text:
    if (literal := _literal(token)) is not None:
        return lambda tag, properties: literal
    if _is_tag(token):
        return lambda tag, properties: tag
    name = _name(token)
    return lambda tag, properties: properties.get(name)


def _compare(left: Token, symbol: str, right: Token) -> Condition:
    """Compare as numbers if either side is written as one, and otherwise as text."""
    operand = _as_number if "NUMBER" in (left.type, right.type) else _as_text
    left_of = operand(left)
    right_of = operand(right)
    holds = _OPERATORS[symbol]

    def compare(tag: str | None, properties: Properties) -> bool | None:
        left_value = left_of(tag, properties)
        right_value = right_of(tag, properties)
        if left_value is None or right_value is None:
            return None
        return holds(left_value, right_value)

    return compare


def _is_null(token: Token) -> Condition:
    text_of = _as_text(token)
    return lambda tag, properties: text_of(tag, properties) is None


def _between(token: Token, low: Token, high: Token) -> Condition:
    return _combine([_compare(token, ">=", low), _compare(token, "<=", high)], decisive=False)


def _among(token: Token, *choices: Token) -> Condition:
    if token.type == "NUMBER" or any(choice.type != "STRING" for choice in choices):
        return _combine([_compare(token, "=", choice) for choice in choices], decisive=True)
    text_of = _as_text(token)
    texts = set(map(_unquote, choices))

    def among(tag: str | None, properties: Properties) -> bool | None:
        text = text_of(tag, properties)
        return None if text is None else text in texts

    return among


def _like(token: Token, pattern: Token, escape: Token | None = None) -> Condition:
    matches = _like_regex(pattern, escape).fullmatch
    text_of = _as_text(token)

    def like(tag: str | None, properties: Properties) -> bool | None:
        text = text_of(tag, properties)
        return None if text is None else matches(text) is not None

    return like


def _like_regex(pattern: Token, escape: Token | None) -> re.Pattern[str]:
    escape_char = None if escape is None else _unquote(escape)
    if escape_char is not None and len(escape_char) != 1:
        raise InvalidRequest(f"ESCAPE takes one character, not {escape}.")
    pieces = [""]  # the expressions for what lies between the % signs
    chars = iter(_unquote(pattern))
    for char in chars:
        if char == escape_char:
            if (escaped := next(chars, None)) is None:
                raise InvalidRequest(f"the pattern {pattern} ends with its ESCAPE character. Double it.")
            pieces[-1] += re.escape(escaped)
        elif char == "%":
            pieces.append("")
        else:
            pieces[-1] += "." if char == "_" else re.escape(char)
    if len(pieces) == 1:
        return re.compile(pieces[0], re.DOTALL)
    first, *middle, last = pieces
    # An atomic group keeps the first match of each middle piece, so no pattern can backtrack without end.
    atomic_middle = "".join(f"(?>.*?{piece})" for piece in middle if piece)
    return re.compile(f"{first}{atomic_middle}.*{last}", re.DOTALL)


_PREDICATES: dict[str, Callable[..., Condition]] = {
    "compare": _compare,
    "is_null": _is_null,
    "between": _between,
    "among": _among,
    "like": _like,
}
