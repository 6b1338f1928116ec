"""Reads the comments that explain a class's fields or a module's constants."""

import ast
import inspect
import io
import textwrap
import tokenize
from types import ModuleType


def comments_by_name(owner: type | ModuleType) -> dict[str, str]:
    """Return, for each name that `owner` assigns or annotates, the comment beside it, or else just above it."""
    source = textwrap.dedent(inspect.getsource(owner))
    on_own_line: dict[int, str] = {}
    beside_code: dict[int, str] = {}
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        if token.type == tokenize.COMMENT and not token.string.startswith(("# type:", "# noqa")):
            comments = on_own_line if token.line.lstrip().startswith("#") else beside_code
            comments[token.start[0]] = token.string.removeprefix("#").strip()

    statements = ast.parse(source).body
    if isinstance(statements[0], ast.ClassDef) and isinstance(owner, type):
        statements = statements[0].body
    found = {}
    for statement in statements:
        match statement:
            case ast.AnnAssign(target=ast.Name(id=name)) | ast.Assign(targets=[ast.Name(id=name)]):
                first_line = statement.lineno
                while first_line - 1 in on_own_line:
                    first_line -= 1
                above = " ".join(on_own_line[line] for line in range(first_line, statement.lineno))
                found[name] = beside_code.get(statement.lineno, above)
    return found
