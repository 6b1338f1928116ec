"""How the links to several brokers' dashboards become one login, which can be ended on all of them.

A broker gives a link that ends in USER~END~KEY. Whoever asked for it turns that into USER~END~ID~SIGNATURE, with the
same id for every broker. The key signs the id and is then dropped, so a link's holder cannot give it another id.
"""

import hmac
import secrets


def new_login_id() -> str:
    return secrets.token_hex(16)


def bind_to_login(link: str, login_id: str) -> str:
    """Make what a broker gave, a link or only its token, part of a login."""
    start, _, key = link.rpartition("~")
    signature = hmac.digest(key.encode(), login_id.encode(), "sha256")
    return f"{start}~{login_id}~{signature.hex()}"
