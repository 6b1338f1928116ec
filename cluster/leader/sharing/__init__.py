"""Sharing a subscription's messages among its members, by lease.

A member polls, and is leased the messages of the reply. It holds them until it settles them, gives them back or is
dropped. The leases are in the leader's memory. The log has only a roster of the members, so that a new leader knows
whom to ask what they hold.
"""
