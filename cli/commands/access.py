"""`mqcluster access`: making and rotating a cluster's certificates and the peers' secret."""

import ipaddress
import re
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import click

from mqcluster.cli.io.terminal import say, show, show_json
from mqcluster.cli.options import Parsed, examples, folder_option, json_option
from mqcluster.cluster.auth.access_folder import AccessFolder, new_secret, open_folder, write_private
from mqcluster.cluster.auth.certificates import AUTHORITY_DAYS, Authority, hosts_of, read_certificates, to_pem
from mqcluster.cluster.auth.users import User, check_user_name, format_users
from mqcluster.protocol.auth.private_files import read_text
from mqcluster.protocol.auth.rights import EVERY_TOPIC
from mqcluster.protocol.errors import Conflict, InvalidRequest
from mqcluster.protocol.net.address import split_address
from mqcluster.protocol.util.clock import current_clock
from mqcluster.storage.disk import Disk

# Apple's systems accept a certificate of at most 825 days, and ours are also valid for the day before they are made.
DEFAULT_DAYS = 824
_LOOPBACK = ("127.0.0.1", "::1", "localhost")
_HOST_NAME = re.compile(r"(\*\.)?([a-z0-9_-]{1,63}\.)*(?![0-9]+$)[a-z0-9_-]{1,63}")


def _parse_host(text: str) -> str:
    host = text.lower()
    with suppress(InvalidRequest):
        host = split_address(text)[0]
    try:
        address = ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        if len(host) < 254 and _HOST_NAME.fullmatch(host):
            return host
    else:
        if not address.is_unspecified:
            return str(address)
    raise InvalidRequest(
        f"{text!r:.80} is not a host that others can dial. Write a name, an IP address, or *.DOMAIN for many names."
    )


def _parse_hosts(text: str) -> tuple[str, ...]:
    return tuple(map(_parse_host, text.replace(",", " ").split()))


_HOSTS = Parsed("host,...", _parse_hosts)
_days_option = click.option(
    "--days",
    type=click.IntRange(1, AUTHORITY_DAYS),
    default=DEFAULT_DAYS,
    show_default=True,
    help="How long the certificate lasts.",
)
_what_argument = click.argument("what", type=click.Choice(["authority", "peer-secret"]))


@click.group(epilog=examples("mqcluster access init --hosts 10.0.0.1,10.0.0.2,10.0.0.3", "mqcluster access show"))
def access() -> None:
    """Make and rotate a cluster's certificates and the secret that its servers share.

    These commands change only files. Servers read their copy of the folder `server` again when it changes.
    """


@access.command(epilog=examples("mqcluster access init --hosts 10.0.0.1,10.0.0.2,10.0.0.3"))
@click.option("--hosts", type=_HOSTS, required=True, help="Every broker's and name server's name or address.")
@click.option("--user", type=Parsed("name", check_user_name), default="admin", show_default=True, help="The first one.")
@_days_option
@folder_option
def init(hosts: tuple[str, ...], user: str, days: int, path: Path) -> None:
    """Make an authority, the servers' credentials, and a first user who has every right."""
    if path.exists() and any(path.iterdir()):
        raise Conflict(f"{path} is not empty, and nothing in it was changed. Choose a new folder with --dir.")
    parent = path.resolve().parent
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=parent) as scratch:
        unfinished = AccessFolder(Path(scratch, "access"))
        authority = Authority.new()
        write_private(unfinished.authority, authority.to_pem())
        write_private(unfinished.path / ".gitignore", "*\n")
        write_private(unfinished.certificate, authority.issue(_with_loopback(hosts), days))
        write_private(unfinished.authorities, to_pem([authority.certificate]))
        write_private(unfinished.peer_secrets, f"{new_secret()}\n")
        write_private(unfinished.users_file, format_users([]))
        unfinished.save_user(User(user, (new_secret().encode(),), admin=(EVERY_TOPIC,)))
        unfinished.path.replace(path.resolve())
    Disk(parent).sync()
    folder = AccessFolder(path)
    say(f"Copy {folder.server} to every server, and start each with: --credentials {folder.server}")
    say(f"Clients connect as {user} with: --credentials {folder.file_of(user)}")
    say(f"Keep {folder.authority} to yourself. Only these commands need it.")


@access.command(epilog=examples("mqcluster access renew", "mqcluster access renew --add-hosts 10.0.0.4"))
@click.option("--add-hosts", type=_HOSTS, default="", help="Further names or addresses of servers.")
@click.option("--hosts", type=_HOSTS, help="A list to replace the present one.")
@_days_option
@folder_option
def renew(add_hosts: tuple[str, ...], hosts: tuple[str, ...] | None, days: int, path: Path) -> None:
    """Give the servers a new certificate and key. Clients need no change."""
    with open_folder(path) as folder:
        present, *chain = read_certificates(folder.certificate)
        names = _with_loopback([*(hosts or hosts_of(present)), *add_hosts])
        write_private(folder.certificate, Authority.read(folder.authority).issue(names, days, chain))
    say(f"The certificate is for {', '.join(names)}. {folder.copy_advice}")


@access.command(epilog=examples("mqcluster access rotate peer-secret", "mqcluster access rotate authority"))
@_what_argument
@folder_option
def rotate(what: str, path: Path) -> None:
    """Make a new authority or peer secret. The old one counts too, until `access retire`."""
    with open_folder(path) as folder:
        if what in _rotating(folder):
            raise Conflict(f"the last rotation is not over. End it with: mqcluster access retire {what}")
        if what == "peer-secret":
            write_private(folder.peer_secrets, f"{new_secret()}\n{read_text(folder.peer_secrets)}")
            say(folder.copy_advice)
        else:
            old = Authority.read(folder.authority)
            new = Authority.new()
            certificate = new.issue(*_hosts_and_days(folder), [old.vouch_for(new)])
            folder.trust(to_pem([new.certificate, old.certificate]))
            write_private(folder.authority, new.to_pem())
            write_private(folder.certificate, certificate)
            say(f"{folder.copy_advice} Give every user their new file from {folder.file_of('').parent}.")
    say(f"When all have it, run: mqcluster access retire {what}")


@access.command(epilog=examples("mqcluster access retire peer-secret", "mqcluster access retire authority"))
@_what_argument
@folder_option
def retire(what: str, path: Path) -> None:
    """End a rotation. Whoever has only the old authority or peer secret can no longer connect."""
    with open_folder(path) as folder:
        if what not in _rotating(folder):
            raise Conflict(f"there is no old {what} to retire. Make a new one with: mqcluster access rotate {what}")
        if what == "peer-secret":
            write_private(folder.peer_secrets, f"{read_text(folder.peer_secrets).split()[0]}\n")
            say(folder.copy_advice)
        else:
            authority = Authority.read(folder.authority)
            write_private(folder.certificate, authority.issue(*_hosts_and_days(folder)))
            folder.trust(to_pem([authority.certificate]))
            say(f"{folder.copy_advice} Users trust the old authority until they have their files once more.")


@access.command("show", epilog=examples("mqcluster access show"))
@json_option
@folder_option
def show_access(as_json: bool, path: Path) -> None:
    """Show the certificate's hosts, when it expires, and any rotation that is not over."""
    with open_folder(path) as folder:
        certificate = read_certificates(folder.certificate)[0]
        authority = read_certificates(folder.authorities)[0]
        hosts = hosts_of(certificate)
        rotating = _rotating(folder)
    expires_at = f"{certificate.not_valid_after_utc:%Y-%m-%dT%H:%M:%SZ}"
    authority_expires_at = f"{authority.not_valid_after_utc:%Y-%m-%dT%H:%M:%SZ}"
    if as_json:
        expiries = {"expires_at": expires_at, "authority_expires_at": authority_expires_at}
        show_json({"hosts": hosts, **expiries, "rotating": rotating})
        return
    show(f"Hosts: {', '.join(hosts)}")
    show(f"The certificate expires at {expires_at}, and the authority at {authority_expires_at}.")
    for what in rotating:
        show(f"The old {what} still counts. To end that, run: mqcluster access retire {what}")


def _with_loopback(hosts: Sequence[str]) -> list[str]:
    return list(dict.fromkeys([*hosts, *_LOOPBACK]))


def _hosts_and_days(folder: AccessFolder) -> tuple[list[str], int]:
    """Return the certificate's hosts and its days, for one that replaces it."""
    present = read_certificates(folder.certificate)[0]
    return hosts_of(present), max(DEFAULT_DAYS, (present.not_valid_after_utc - current_clock().now()).days)


def _rotating(folder: AccessFolder) -> list[str]:
    """Return the things whose rotation has begun and is not over."""
    versions = {
        "authority": len(read_certificates(folder.authorities)),
        "peer-secret": len(read_text(folder.peer_secrets).split()),
    }
    return [what for what, count in versions.items() if count > 1]
