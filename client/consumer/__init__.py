"""Reading a topic, with or without a consumer group.

Without a group, a `Reader` has a `Cursor` at each broker group.

With one, a `GroupMembership` has a `Member` for each topic at each broker group. Its `Intake` decides how many messages
each may ask for. The member's `Fetcher` leases them into its `PrefetchBuffer`, the program takes them from there, and
its `Committer` reports what became of them. To settle a message is to acknowledge it, ask for a retry or give it back.
Until then it is open.

A message that may have killed another member is a suspect, and is handled in isolation: the leader is told first, so
that it can blame that one message if this process dies too.
"""
