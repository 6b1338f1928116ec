"""Lists the calls of the trio `Admin` in the asyncio and blocking ones. Run it after adding a call.

The lists are written out, and not made at import, so that a type checker sees each call's signature.
"""

import inspect
import re
from pathlib import Path

from mqcluster.client.admin.admin import Admin

_BRIDGE = Path(__file__).parents[1] / "client" / "bridge"
_NOTICE = "    # `python -m tools.bridged_admin` writes these.\n"


def _bridged_calls() -> str:
    lines = []
    for name, method in inspect.getmembers(Admin, inspect.isfunction):
        if not name.startswith("_"):
            wrapper = "_bridged_pages" if inspect.isasyncgenfunction(method) else "_bridged"
            lines.append(f"    {name} = {wrapper}(core_admin.Admin.{name})\n")
    return "".join(lines)


def main() -> None:
    for path in (_BRIDGE / "aio.py", _BRIDGE / "blocking.py"):
        text, lists = re.subn(re.escape(_NOTICE) + r"(.+\n)+", _NOTICE + _bridged_calls(), path.read_text("utf-8"))
        if lists != 1:
            raise SystemExit(f"{path} must have this line once, above its list of admin calls:\n{_NOTICE}")
        path.write_text(text, "utf-8")


if __name__ == "__main__":
    main()
