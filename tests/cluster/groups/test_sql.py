"""The SQL filter against SQLite, and its errors and limits."""

import sqlite3
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mqcluster import InvalidRequest, LimitExceeded
from mqcluster.cluster.filters.compiler import compile_filter
from mqcluster.cluster.filters.sql import compile_sql

NUMBERS = ["0", "1", "2", "10", "-1", "1.0", "1.5", ".5", "1e1", "+2", "9007199254740993", "9007199254740992"]
TEXTS = [*NUMBERS[:8], "", " 2 ", "a", "A", "ab", "aba", "a%", "a_b", "it's", "é", "a\nb", "2x", "nan", "1_0"]
COLUMNS = st.sampled_from(["a", "b", "TAGS"])
ROWS = st.lists(st.tuples(*[st.none() | st.sampled_from(TEXTS + NUMBERS)] * 3), min_size=8, max_size=8)
STRINGS = st.sampled_from(TEXTS).map(lambda text: "'" + text.replace("'", "''") + "'")
NOT = st.sampled_from(["", "NOT "])
OPERATORS = st.sampled_from(["=", "<>", "!=", "<", "<=", ">", ">="])


@st.composite
def comparisons(draw):
    """Return a comparison in the filter's spelling and in SQLite's, which names the column's numeric twin."""
    column, numeric, negation = draw(COLUMNS), draw(st.booleans()), draw(NOT)
    values = st.sampled_from(NUMBERS) if numeric else STRINGS | COLUMNS
    forms = [
        f"@ {draw(OPERATORS)} {draw(values)}",
        f"{draw(values)} {draw(OPERATORS)} @",
        f"@ {negation}BETWEEN {draw(values)} AND {draw(values)}",
        f"@ {negation}IN ({', '.join(draw(st.lists(values, min_size=1, max_size=3)))})",
    ]
    if not numeric:
        pattern = "".join(draw(st.lists(st.sampled_from(["a", "A", "b", "%", "%", "_", ".", "!%", "!_"]), max_size=4)))
        forms += [f"@ IS {negation}NULL", f"@ {negation}LIKE '{pattern}'", f"@ {negation}LIKE '{pattern}' ESCAPE '!'"]
    form = draw(st.sampled_from(forms))
    return form.replace("@", column), form.replace("@", f"{column}_number" if numeric else column)


def combine(parts):
    forms = st.sampled_from(["{} AND {}", "{} OR {}", "({} or {})", "NOT {} and {}", "NOT ({} AND {})"])
    return st.builds(lambda form, x, y: (form.format(x[0], y[0]), form.format(x[1], y[1])), forms, parts, parts)


def ask_sqlite(expression, rows):
    with closing(sqlite3.connect(":memory:")) as db:
        db.execute("PRAGMA case_sensitive_like = ON")
        # A NUMERIC column converts the text that is a number, and keeps any other, which is then made unknown.
        db.execute(
            "CREATE TABLE m (a TEXT, b TEXT, TAGS TEXT, a_number NUMERIC, b_number NUMERIC, TAGS_number NUMERIC)"
        )
        db.executemany("INSERT INTO m VALUES (?, ?, ?, ?, ?, ?)", [row * 2 for row in rows])
        for column in ("a_number", "b_number", "TAGS_number"):
            db.execute(f"UPDATE m SET {column} = NULL WHERE typeof({column}) = 'text'")
        return [truth for (truth,) in db.execute(f"SELECT {expression} FROM m ORDER BY rowid")]


@settings(max_examples=300)
@given(st.recursive(comparisons(), combine, max_leaves=3), ROWS)
def test_a_condition_gives_the_answer_that_sqlite_gives(expression, rows):
    expected = ask_sqlite(expression[1], rows)
    spelling, condition = compile_sql(expression[0])
    messages = [(tag, {k: v for k, v in (("a", a), ("b", b)) if v is not None}) for a, b, tag in rows]
    assert [condition(*message) for message in messages] == expected
    assert [compile_sql(spelling)[1](*message) for message in messages] == expected


@pytest.mark.parametrize(
    "text",
    ["", "a", "a =", "a == 1", "a = NULL", "a = TRUE", "a + 1 = 2", "f(a) = 1", "a = 'x", "a IN ()", "a = 1; b = 2"],
)
def test_anything_else_is_an_error_that_lists_what_is_allowed(text):
    with pytest.raises(InvalidRequest, match=r"is not valid.*BETWEEN"):
        compile_filter("sql", text)


@pytest.mark.parametrize("text", ["a LIKE 'x' ESCAPE 'ab'", "a LIKE 'x!' ESCAPE '!'"])
def test_a_bad_escape_is_an_error(text):
    with pytest.raises(InvalidRequest, match="ESCAPE"):
        compile_filter("sql", text)


@pytest.mark.parametrize("text", ["", "a ||", "a || *"])
def test_a_bad_tag_filter_is_an_error(text):
    with pytest.raises(InvalidRequest, match="not a tag filter"):
        compile_filter("tags", text)


def test_names_may_start_like_keywords_or_be_quoted():
    _, condition = compile_sql("""order.id = 1 AND notes = 'x' AND "in" = 'y' AND "TAGS" = 'z'""")
    assert condition(None, {"order.id": "1", "notes": "x", "in": "y", "TAGS": "z"}) is True


@pytest.mark.parametrize(("before", "after"), [("(", ")"), ("NOT ", "")])
def test_nesting_stops_at_32(before, after):
    compile_filter("sql", before * 32 + "a = 1" + after * 32)
    for depth in (33, 1000):
        with pytest.raises(LimitExceeded, match="32 deep"):
            compile_filter("sql", before * depth + "a = 1" + after * depth)


def test_size_stops_at_4_kib():
    compile_filter("sql", "a = 1".ljust(4096))
    with pytest.raises(LimitExceeded, match="4 KiB"):
        compile_filter("sql", "a = 1".ljust(4097))


@pytest.mark.timeout(30)
def test_no_pattern_or_number_backtracks_without_end():
    assert compile_sql("a LIKE '" + "%a" * 2000 + "%b'")[1](None, {"a": "a" * 32_000}) is False
    assert compile_sql("a > 1")[1](None, {"a": "1" * 32_000 + "x"}) is None
    for text in ("a = " + "1" * 4000 + "x", "a = '" + "''" * 2000):
        with pytest.raises(InvalidRequest):
            compile_filter("sql", text)
