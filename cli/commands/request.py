"""`mqcluster request`: sending a request and printing its reply."""

import os
import sys
from typing import Any

import click

from mqcluster.cli.io.bodies import for_stdout, join_lines
from mqcluster.cli.io.streams import read_stdin, write_stdout
from mqcluster.cli.io.terminal import say
from mqcluster.cli.options import TOPIC, attribute_options, examples
from mqcluster.cli.runtime.running import client_command
from mqcluster.client.client import Client
from mqcluster.protocol.limits import MAX_BODY_BYTES, MIB


@click.command(epilog=examples("mqcluster request prices sku-1 --timeout 2s", "mqcluster request render < page.html"))
@click.argument("topic", type=TOPIC)
@click.argument("body", required=False)
@attribute_options
@client_command
async def request(
    client: Client, topic: str, body: str | None, properties: tuple[tuple[str, str], ...], **attributes: Any
) -> None:
    """Send BODY, or else all of stdin, as a request to TOPIC, and print the reply.

    It fails with the responder's error, or when no reply has come within --timeout.
    """
    data = await _read_body() if body is None else os.fsencode(body)
    reply = await client.request(topic, data, properties=dict(properties), **attributes)
    await write_stdout(join_lines(for_stdout([reply.body])))


async def _read_body() -> bytes:
    if sys.stdin.isatty():
        say("Type the request, and end with Ctrl-D.")
    if len(data := await read_stdin(MAX_BODY_BYTES + 1)) > MAX_BODY_BYTES:
        raise click.ClickException(
            f"stdin is over the limit of {MAX_BODY_BYTES // MIB} MiB. Store it elsewhere and send a reference."
        )
    return data
