"""How an empty broker comes to belong to a group: by bootstrapping it with its peers, or by joining it."""

import hashlib
import logging
from collections.abc import Collection, Mapping

import trio

from mqcluster.protocol.auth.credentials import Credentials
from mqcluster.protocol.codec import encode
from mqcluster.protocol.errors import AccessDenied, BrokerFailed, Error
from mqcluster.protocol.net.handshake import Introduction, connect_to
from mqcluster.replication.raft.membership import Configuration, Member, save_configuration
from mqcluster.replication.raft.timeouts import Timeouts
from mqcluster.storage.identity import Identity, InitialMember, Standing
from mqcluster.storage.records import MEMBERS, make_entry
from mqcluster.storage.recovery import truncate_tail
from mqcluster.storage.segments import Segments
from mqcluster.storage.state import Store

logger = logging.getLogger("mqcluster.replication")

_RETRY_S = 0.05
_REPORT_AFTER_TRIES = 20

Survey = Mapping[str, Introduction | str]  # for each address, its answer or why there is none


class Denial(str):
    """Why there is no answer, when the credentials are the cause. A broker may well be running there."""


async def survey(addresses: Collection[str], credentials: Credentials, timeout_s: float) -> Survey:
    """Ask each address who it is."""
    answers: dict[str, Introduction | str] = dict.fromkeys(addresses, "no answer")

    async def ask(address: str) -> None:
        try:
            async with connect_to(address, credentials) as (_, introduction):
                answers[address] = introduction
        except Error as error:
            answers[address] = Denial(error) if isinstance(error, AccessDenied) else str(error)

    with trio.move_on_after(timeout_s):
        async with trio.open_nursery() as nursery:
            for address in addresses:
                nursery.start_soon(ask, address)
    return answers


async def find_group(me: Identity, address: str, credentials: Credentials, timeouts: Timeouts) -> Identity:
    """Wait until this broker can bootstrap or join the group of `me.peers`, and return its identity there."""
    others = [peer for peer in me.peers if peer != address]
    previous: Survey | None = None
    tries = 0
    reported = ""
    while True:
        answers = await survey(others, credentials, timeouts.exchange_s)
        outcome = decide(me, address, answers)
        # Two equal surveys in a row show that there was one moment at which all were empty. So a broker
        # that was wiped cannot bootstrap a second group beside one that it has served. A group that
        # exists needs no such proof, and while it is busy no two of its answers are equal.
        exists = any(isinstance(answer, Introduction) and answer.group_id for answer in answers.values())
        if isinstance(outcome, str):
            tries += 1
            if tries >= _REPORT_AFTER_TRIES and outcome != reported:
                reported = outcome
                logger.warning("waiting to bootstrap group %r: %s", me.group_name, outcome)
            await trio.sleep(_RETRY_S)
        elif exists or answers == previous:
            return outcome
        previous = answers


def decide(me: Identity, address: str, answers: Survey) -> Identity | str:
    """Return this broker's identity in its group, or what it is still waiting for."""
    heard = [answer for answer in answers.values() if isinstance(answer, Introduction)]
    for other in heard:
        if other.group_name != me.group_name:
            raise BrokerFailed(
                f"{other.address} is in broker group {other.group_name!r}, but this broker is for "
                f"{me.group_name!r}. Give both the same --broker-group, or correct --peers."
            )
    in_group = [other for other in heard if other.group_id]
    if len({other.group_id for other in in_group}) > 1:
        addresses = ", ".join(other.address for other in in_group)
        raise BrokerFailed(f"{addresses} belong to different groups of one name. List only one group in --peers.")
    if in_group:
        initial_members = max(map(initial_members_of, in_group), key=len)
        if InitialMember(me.member_id, address) in initial_members:
            return _as_initial_member(me, initial_members)
        peers = tuple(dict.fromkeys((*in_group[0].peers, *me.peers)))
        return me._replace(
            standing=Standing.NEEDS_SNAPSHOT,
            group_id=in_group[0].group_id,
            initial_members=initial_members,
            peers=peers,
        )
    problems = [f"{peer} ({answer})" for peer, answer in answers.items() if isinstance(answer, str)]
    problems += [
        f"{other.address} (its --peers are {','.join(other.peers)}; give every broker the same list)"
        for other in heard
        if set(other.peers) != set(me.peers)
    ]
    if problems:
        return "every peer must answer and be empty, but not yet " + ", ".join(problems)
    everyone = [InitialMember(me.member_id, address)]
    everyone += [InitialMember(other.member_id, other.address) for other in heard]
    return _as_initial_member(me, tuple(sorted(everyone, key=lambda member: member.address)))


def initial_members_of(other: Introduction) -> tuple[InitialMember, ...]:
    return tuple(InitialMember(member_id, address) for member_id, address in other.initial_members)


def _as_initial_member(me: Identity, initial_members: tuple[InitialMember, ...]) -> Identity:
    """Return an initial member's identity. Each works the group's id out from the same list, so they all agree."""
    group_id = hashlib.sha256(encode(initial_members)).hexdigest()[:32]
    peers = tuple(member.address for member in initial_members)
    return me._replace(standing=Standing.SOUND, group_id=group_id, initial_members=initial_members, peers=peers)


def write_first_entry(segments: Segments, store: Store, initial_member: Identity) -> None:
    """Write the first configuration to an empty log and store. Saving the identity completes the bootstrap."""
    members = tuple(Member(member_id, address, voter=True) for member_id, address in initial_member.initial_members)
    entry = make_entry(
        0, 1, 0, MEMBERS, [Configuration(1, initial_member.group_id, initial_member.group_name, members).pack()]
    )
    segments.erase_from(0)
    segments.write(0, entry.record or b"")
    truncate_tail(segments, 0, entry.end)
    save_configuration(store, entry)
    store.checkpoint(entry.mark)
