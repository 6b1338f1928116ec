"""`mqcluster worker`: a supervisor, which is the group's member, lends messages to processes that run the handler.

The supervisor runs none of the program's code. So nothing that a handler does can cost a message its lease, and when a
process ends, the supervisor is there to say which attempt has failed.
"""
