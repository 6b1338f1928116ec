"""Counting a new topic or consumer group against its creator's quota."""

from mqcluster.cluster.auth.quota import over_quota
from mqcluster.cluster.auth.users import User
from mqcluster.cluster.state.commands_quotas import Claim
from mqcluster.cluster.state.owners import Owners
from mqcluster.protocol.auth.quotas import Creation
from mqcluster.protocol.limits import check_name
from mqcluster.replication.leadership import Proposals

# A request has this long to create what it has claimed. One that fails takes up its user's quota until then.
CLAIM_MS = 30_000


class Claims:
    """Claims a name for a user, before the request that would create it is handled."""

    def __init__(self, proposals: Proposals, owners: Owners) -> None:
        self._proposals = proposals
        self._owners = owners

    async def claim(self, user: User, creation: Creation) -> None:
        """Raise `LimitExceeded` if the user has as many as it may. A refusal costs the log nothing."""
        kind, name = creation
        limit = None if user.quota is None else user.quota.most(kind)
        if limit is None or self._owners.exists(creation):
            return
        check_name(kind.name.lower(), name)
        command = Claim(kind.value, name, user.name, limit, CLAIM_MS)
        if not (self._owners.has_room(creation, user.name, limit) and await self._proposals.execute(command)):
            raise over_quota(user.name, kind.plural, limit, f"To create {name!r}, delete another")
