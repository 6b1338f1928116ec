"""The calls under `/api/`, which the dashboard's pages make.

Every answer is bounded, and comes from a client with the user's own rights. Objects have the JSON forms that the
command line prints, except that a message has a preview of its body.
"""
