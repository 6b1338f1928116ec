"""docs/internals/formats.md is enough to write a client. The one here follows that page, and imports no mqcluster."""

import hmac
import os
import socket
import struct
from pathlib import Path

import cbor2
import google_crc32c

PREAMBLE = b"MQCL" + struct.pack("<I", 2)
LENGTHS = struct.Struct("<II")
FEATURE_LEVEL = 2
WATCH, OPEN_PRODUCER, SEND, FETCH, SEEK, SHOW_GROUP = 1, 2, 3, 5, 6, 34


class Caller:
    """One connection to a broker, as a holder of the peers' secret."""

    def __init__(self, stream):
        self._stream = stream

    def send(self, head, blob=b""):
        encoded = cbor2.dumps(head)
        self._stream.write(LENGTHS.pack(len(encoded), len(blob)) + encoded + blob)
        self._stream.flush()

    def receive(self):
        head = []
        while not head:  # a heartbeat
            head_bytes, blob_bytes = LENGTHS.unpack(self._stream.read(LENGTHS.size))
            head = cbor2.loads(self._stream.read(head_bytes))
            blob = self._stream.read(blob_bytes)
        return head, blob

    def shake_hands(self, address, secret):
        def proof(*transcript):
            return hmac.digest(secret, cbor2.dumps(transcript), "sha256")

        nonce = os.urandom(16)
        self._stream.write(PREAMBLE)
        self.send([nonce, address])
        assert self._stream.read(len(PREAMBLE)) == PREAMBLE
        (server_nonce,), _ = self.receive()
        who = ("", True, "", "", FEATURE_LEVEL)
        transcript = (nonce, server_nonce, address, *who)
        self.send([[proof("caller", *transcript)], *who])
        (server_proof, level, redirect, *_), _ = self.receive()
        assert server_proof == proof("server", *transcript, level, redirect)

    def ask(self, *request, blob=b""):
        self.send([5, *request], blob)
        (request_id, error, reply), blob = self.receive()
        assert (request_id, error) == (5, None)
        return reply, blob


def test_a_client_written_from_the_page_sends_and_reads(mqcluster_broker):
    mqcluster_broker.client.admin.create_topic("t", 1)
    (address,) = mqcluster_broker.addresses
    secret = Path(os.environ["XDG_CONFIG_HOME"], "mqcluster", "secret").read_bytes().strip()
    host, port = address.split(":")
    with socket.create_connection((host, int(port)), timeout=30) as sock, sock.makefile("rwb") as stream:
        caller = Caller(stream)
        caller.shake_hands(address, secret)

        (producer_id, *_), _ = caller.ask(OPEN_PRODUCER)
        batch = cbor2.dumps([b"first", b"second"])
        header = ["t", 0, 2, 0, len(batch), google_crc32c.value(batch), None, None]
        ([(outcome_tag, _first_id, messages, *_)],), _ = caller.ask(
            SEND, producer_id, 1, 1, False, [header], blob=batch
        )
        assert (outcome_tag, messages) == (0, 2)

        (topic_id, offsets), _ = caller.ask(SEEK, "t", None)
        assert offsets == [2]
        _, blob = caller.ask(FETCH, "t", topic_id, 1, [[0, 0]], "tags", "*", 0.0)
        assert cbor2.loads(blob) == [b"first", b"second"]

        caller.send([6, SHOW_GROUP, "billing"])
        (request_id, (name, _text), reply), _ = caller.receive()
        assert (request_id, name, reply) == (6, "NotFound", None)

        caller.send([7, WATCH, "watcher"])
        (request_id, error, (_name, _id, _term, leading, *_)), _ = caller.receive()
        assert (request_id, error, leading) == (0, None, True)
