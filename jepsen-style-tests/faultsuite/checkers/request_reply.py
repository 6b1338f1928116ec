"""Checkers of request-reply. A `send` is a request, and a `handle` is one run of a responder."""

from faultsuite.checkers.queues import final_log, is_complete, sends, sends_by_value
from faultsuite.history import FAILED, OK
from faultsuite.values import pick


def fails(value):
    return pick(value, (True, False, False, False))


def answer_to(value):
    return f"the answer to {value}."


def wrong_answer(ops):
    """A caller gets the result, or the error, that a responder gave for that very request."""
    for op in sends(ops):
        if op.outcome == OK:
            (value,) = op.values
            if fails(value):
                is_right = op.details.get("failure", "").endswith(answer_to(value))
            else:
                is_right = op.details.get("result") == answer_to(value)
            if not is_right:
                yield f"{value} was answered with {op.details}"


def handled_wrongly(ops):
    """No request is handled that was refused, or never made."""
    requests = sends_by_value(ops)
    for value in sorted({op.values[0] for op in ops if op.kind == "handle"}):
        if value not in requests:
            yield f"{value} was handled, but never sent"
        elif requests[value].outcome == FAILED:
            yield f"{value} was handled, but was refused ({requests[value].error})"


def not_stored(ops):
    """A request that was handled is in the final read."""
    if is_complete(ops):
        stored = {message.value for message in final_log(ops).values()}
        for value in sorted({op.values[0] for op in ops if op.kind == "handle"} - stored):
            yield f"{value} was handled, and is not in the final read"
