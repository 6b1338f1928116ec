"""A RocketMQ broker.conf, read as the options of `join`."""

import difflib
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

import javaproperties

from mqcluster.cli.config.file import ConfigError, Entry, Options, fold
from mqcluster.cli.options import parse_count
from mqcluster.protocol.errors import InvalidRequest
from mqcluster.protocol.net.address import DEFAULT_ADDRESS, join_address, parse_address, split_address

T = TypeVar("T")


class _Option(NamedTuple):
    """The option that a key sets."""

    name: str
    unit: str = ""  # for a key whose value is a bare number


# The keys that set one option each.
_PLAIN = {
    "brokerClusterName": _Option("cluster-name"),
    "dLegerGroup": _Option("broker-group"),
    "brokerName": _Option("broker-group"),  # later, so it wins: it is the name that RocketMQ's routes carry
    "storePathRootDir": _Option("data-dir"),
    "messageDelayLevel": _Option("delay-levels"),
    "fileReservedTime": _Option("retention", "h"),
    "deleteWhen": _Option("delete-hours"),
    "autoCreateTopicEnable": _Option("auto-create-topics"),
    "maxMessageSize": _Option("max-body-size", "b"),
    "transactionTimeOut": _Option("transaction-timeout", "ms"),
    "transactionCheckInterval": _Option("transaction-check-interval", "ms"),
    "transactionCheckMax": _Option("transaction-check-max"),
}
_UNITS = {"h": "hours", "b": "bytes", "ms": "milliseconds"}
_MAPPED = (*_PLAIN, "namesrvAddr", "brokerIP1", "listenPort", "bindAddress", "dLegerPeers", "dLegerSelfId")
# These set nothing, but tell whether the broker is meant to have replicas.
_REPLICA_SWITCHES = ("enableDLegerCommitLog", "enableControllerMode")
_READ = {fold(key): key for key in (*_MAPPED, *_REPLICA_SWITCHES, "brokerRole", "brokerId", "totalReplicas")}
_ROLES = ("ASYNC_MASTER", "SYNC_MASTER", "SLAVE")
_ACCESS_SWITCHES = ("aclEnable", "authenticationEnabled", "authorizationEnabled")

# RocketMQ's own keys that are as close to one above as a misspelling is.
_LOOKALIKES = frozenset(map(fold, ("brokerIP2", "haListenPort")))
_LIKENESS = 0.85

_NO_CONTROLLER = (
    "this is a controller's or a name server's file. Brokers elect their own leader, so no controller is needed; "
    "for a name server, run `mqcluster namesrv`. Give --config a broker's file."
)
_OTHER_PROGRAMS = {
    "brokerConfigPaths": "this is a broker container's file. Run one `mqcluster join --config` for each file it lists.",
    "controllerDLegerPeers": _NO_CONTROLLER,
    "enableControllerInNamesrv": _NO_CONTROLLER,
    "supportActingMaster": _NO_CONTROLLER,
}
_EVERY_INTERFACE = ("0.0.0.0", "::")


def apply_broker_conf(path: Path, text: str, options: Options) -> list[str]:
    """Set `options` from the file, and return what its owner should be told."""
    conf = _BrokerConf(path, text, options)
    conf.set_plain_options()
    conf.set_addresses()
    conf.check_replicas()
    conf.check_store()
    return conf.notes


class _BrokerConf:
    """A parsed broker.conf. Each public method sets or checks one part of the options, and may add to `notes`."""

    def __init__(self, path: Path, text: str, options: Options) -> None:
        self.notes: list[str] = []
        self._options = options
        self._entries: dict[str, Entry] = {}
        entries = _parse_properties(path, text)
        last = {fold(entry.key): entry for entry in entries}
        for key, reason in _OTHER_PROGRAMS.items():
            if fold(key) in last:
                raise last[fold(key)].error(reason)
        for entry in entries:
            winner = last[fold(entry.key)]
            if fold(entry.key) not in _READ:
                _check_unread_key(entry, options)
            elif entry.value != winner.value:
                self.notes.append(f"{entry} is not used, because line {winner.line} sets it again")
            elif entry.value:
                _check_value(entry)
                self._entries[_READ[fold(entry.key)]] = entry
            else:
                self.notes.append(f"{entry} is not used, because it is empty")
        if unneeded := [entry.key for key, entry in last.items() if _READ.get(key) not in _MAPPED]:
            self.notes.append(
                f"{path}: not needed, and ignored: {', '.join(unneeded)}. "
                "Every send is on the disks of a majority before it is acknowledged"
            )
        for key in map(fold, _ACCESS_SWITCHES):
            if key in last and last[key].value.lower() == "true":
                self.notes.append(f"{last[key]}: RocketMQ's accounts are not read. Users come from --credentials")

    def _parse(self, key: str, parse: Callable[[str], T]) -> T | None:
        entry = self._entries.get(key)
        try:
            return None if entry is None else parse(entry.value)
        except InvalidRequest as error:
            raise self._entries[key].error(error) from None

    def _note_unused(self, key: str, reason: str) -> None:
        self.notes.append(f"{self._entries[key]} is not used, because {reason}")

    def set_plain_options(self) -> None:
        entries = self._entries
        for key, (option, unit) in _PLAIN.items():
            if entry := entries.get(key):
                if unit and not re.fullmatch("[0-9]+", entry.value):
                    raise entry.error(f"{entry.value!r:.60} is not a number of {_UNITS[unit]}. Write digits alone.")
                self._options.set(option, entry.value + unit, entry)
        if entry := entries.get("namesrvAddr"):
            self._options.set("namesrv", entry.value.replace(";", ","), entry)
        if len({entries[key].value for key in ("brokerName", "dLegerGroup") if key in entries}) > 1:
            self._note_unused("dLegerGroup", "brokerName names the group")

    def set_addresses(self) -> None:
        """RocketMQ has a port for clients and one for Raft. We have one port, and take Raft's, which the peers know."""
        options = self._options
        host = self._parse("brokerIP1", _parse_host)
        port = self._parse("listenPort", _parse_port)
        if own := self._set_peers():
            for key, value, used in zip(("brokerIP1", "listenPort"), (host, port), split_address(own), strict=True):
                if value not in (None, used):
                    self._note_unused(key, f"clients and peers share one address, which dLegerPeers gives as {own}")
            host, port = split_address(own)
        bound_host = self._parse("bindAddress", _parse_host)
        if not options.is_given("listen"):
            default_host, default_port = split_address(DEFAULT_ADDRESS)
            options.values["listen"] = join_address(bound_host or host or default_host, port or default_port)
        listen_host, listen_port = split_address(options.values["listen"])
        if host and not options.is_given("advertise") and listen_host in (bound_host, *_EVERY_INTERFACE):
            options.values["advertise"] = own or join_address(host, listen_port)

    def _set_peers(self) -> str | None:
        """Return this broker's address among them."""
        peers = self._parse("dLegerPeers", _parse_peers)
        self_id = self._entries.get("dLegerSelfId")
        if peers is None:
            if self_id is not None:
                self._note_unused("dLegerSelfId", "the file has no dLegerPeers")
            return None
        entry = self._entries["dLegerPeers"]
        ids = ", ".join(peers)
        self._options.set("peers", list(peers.values()), entry)
        if self_id is None:
            if not self._options.is_given("listen"):
                raise entry.error(f"nothing says which of them this broker is. Set dLegerSelfId to one of {ids}.")
            return None
        if self_id.value not in peers:
            raise self_id.error(f"{self_id.value!r:.60} is not in dLegerPeers. Give one of {ids}.")
        return peers[self_id.value]

    def check_replicas(self) -> None:
        """Refuse a file that describes a replicated broker, if the broker would have no peers."""
        role = self._parse("brokerRole", _parse_role)
        broker_id = self._parse("brokerId", _parse_id)
        asks_for_replicas = {
            "brokerRole": role in ("SLAVE", "SYNC_MASTER"),
            "brokerId": broker_id and role is None,
            "totalReplicas": (self._parse("totalReplicas", parse_count) or 1) > 1,
            **{
                key: self._parse(key, _parse_switch) and "dLegerPeers" not in self._entries for key in _REPLICA_SWITCHES
            },
        }
        values = self._options.values
        has_peers = not set(values["peers"]) <= {values["listen"], values["advertise"]}
        asking_keys = [key for key, asks in asks_for_replicas.items() if asks]
        if asking_keys and not has_peers:
            entry = self._entries[asking_keys[0]]
            raise entry.error(
                f"{entry.value} means a broker with replicas, but it has no peers, so it would run unreplicated. "
                "List the group's brokers (three are advised) with --peers, or with dLegerPeers and dLegerSelfId."
            )

    def check_store(self) -> None:
        entry = self._entries.get("storePathRootDir")
        root = Path(self._options.values["data_dir"])
        if entry and not self._options.is_given("data-dir") and (root / "consumequeue").exists():
            raise entry.error(
                f"{root} holds RocketMQ's data, which cannot be read. Name an empty folder here or with --data-dir."
            )


def _parse_properties(path: Path, text: str) -> list[Entry]:
    entries = []
    line = 1
    try:
        for element in javaproperties.parse(text):
            if isinstance(element, javaproperties.KeyValue):
                entries.append(Entry(path, line, element.key.strip(), element.value.strip()))
            line += element.source.count("\n")
    except javaproperties.InvalidUEscapeError as error:
        raise ConfigError(f"{path}, line {line}: {error}. Write a backslash twice, or use / in a path.") from None
    return entries


def _check_unread_key(entry: Entry, options: Options) -> None:
    """RocketMQ has hundreds of keys, and gains more. So any passes, unless it is likely to be a mistake."""
    key = fold(entry.key)
    if options.has(key):
        raise entry.error("this is not RocketMQ's key but mqcluster's. Give it as a flag, or in a file named *.toml.")
    if not re.fullmatch(r"[A-Za-z][\w.-]{0,99}", entry.key, re.ASCII):
        raise entry.error("this is not a key. Write KEY=VALUE, and start a comment with #. Name a TOML file *.toml.")
    if key not in _LOOKALIKES and (close := difflib.get_close_matches(key, _READ, n=1, cutoff=_LIKENESS)):
        raise entry.error(f"unknown key. Did you mean {_READ[close[0]]}? If not, remove the line.")


def _check_value(entry: Entry) -> None:
    if re.search(r"(^|\s)#", entry.value):
        raise entry.error("in this format, a comment after a value is part of it. Move it to a line of its own.")
    if entry.value[0] in "\"'":
        raise entry.error("in this format, quotes are part of the value. Remove them.")


def _parse_host(text: str) -> str:
    try:
        return split_address(join_address(text.strip("[]"), 0))[0]
    except InvalidRequest:
        raise InvalidRequest(f"{text!r:.60} is not a host. Write an IP address or a name, with no port.") from None


def _parse_port(text: str) -> int:
    if not 0 < (port := parse_count(text)) < 65536:
        raise InvalidRequest(f"{port} is not a port. Give 1 to 65535.")
    return port


def _parse_peers(text: str) -> dict[str, str]:
    peers: dict[str, str] = {}
    for part in text.replace(",", ";").split(";"):
        if part.strip():
            peer_id, dash, address = part.strip().partition("-")
            if not (peer_id and dash):
                raise InvalidRequest(f"{part!r:.60} is not a peer. Write ID-HOST:PORT, such as n0-127.0.0.1:40911.")
            if peer_id in peers or parse_address(address) in peers.values():
                raise InvalidRequest(f"{part!r:.60} repeats an id or an address. Give each peer its own.")
            peers[peer_id] = parse_address(address)
    return peers


def _parse_role(text: str) -> str:
    if text.upper() not in _ROLES:
        raise InvalidRequest(f"{text!r:.60} is not a role. Give one of {', '.join(_ROLES)}, or remove the line.")
    return text.upper()


def _parse_id(text: str) -> int:
    """A broker that a controller numbers has -1."""
    return -1 if text == "-1" else parse_count(text)


def _parse_switch(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise InvalidRequest(f"{text!r:.60} is neither true nor false. Give one of them.")
    return text.lower() == "true"
