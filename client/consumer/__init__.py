"""Reading a topic, with or without a consumer group.

Without a group, a `Reader` has a `Cursor` at each broker group.

With one, a `GroupMembership` has a `Member` at each broker group. The member's `Fetcher` fills its `PrefetchBuffer`,
the program takes messages from there, and its `Committer` reports what became of them. To settle a message is to
acknowledge it or to ask for a retry. Until then it is open.

A message that may have killed an earlier owner of its queue is a suspect, and is handled in isolation: the leader is
told first, so that it can blame that one message if this process dies too.
"""
