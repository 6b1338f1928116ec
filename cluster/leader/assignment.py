"""Sharing queues among a group's members."""

from collections import Counter
from collections.abc import Mapping, Sequence


def assign(owners: Sequence[str | None], members: Mapping[str, int]) -> list[str]:
    """Give each queue an owner. Shares differ by at most one, and no queue moves that need not.

    Each member comes with how many queues it has from the broker groups before this one. Since those are
    shared evenly too, giving the larger shares to the members with fewest keeps the totals even.
    """
    held = Counter(owners)
    share, spare = divmod(len(owners), len(members))
    # Among equals, the larger shares go to those that hold most, so that they give up least.
    ranked = sorted(members, key=lambda member: (members[member], -held[member], member))
    room = {member: share + (rank < spare) for rank, member in enumerate(ranked)}
    kept: list[str | None] = []
    for owner in owners:
        if owner is not None and room.get(owner, 0) > 0:
            room[owner] -= 1
            kept.append(owner)
        else:
            kept.append(None)
    takers = (member for member in ranked for _ in range(room[member]))
    return [next(takers) if owner is None else owner for owner in kept]
