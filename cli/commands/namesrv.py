"""`mqcluster namesrv`: running a name server."""

from typing import Any

import click
import trio

from mqcluster.cli.config.option import configurable
from mqcluster.cli.options import ADDRESS, examples, setting
from mqcluster.cli.runtime.serving import rocketmq_options, serve_until_stopped, stop_with_stdin_option
from mqcluster.embedding.servers import embed_name_server
from mqcluster.protocol.registry import DEFAULT_NAMESRV_ADDRESS


@click.command(epilog=examples("mqcluster namesrv", "mqcluster join --broker-group east --namesrv 127.0.0.1:9876"))
@setting("--listen", type=ADDRESS, default=DEFAULT_NAMESRV_ADDRESS, help="The port for brokers and clients.")
@setting("--advertise", type=ADDRESS, help="Where others reach this name server, if not at --listen.")
@rocketmq_options
@setting("--credentials", type=click.Path(), help="The servers' credentials. Needed on any address but loopback.")
@stop_with_stdin_option
@configurable()
def namesrv(stop_with_stdin: bool, **settings: Any) -> None:
    """Run a name server in the foreground. It tells clients which broker groups there are.

    It stores nothing, and a cluster of one group needs none. Give each broker all of them with --namesrv.
    """
    serve_until_stopped(embed_name_server(**settings), _forever, stop_with_stdin)


async def _forever(address: str) -> None:
    await trio.sleep_forever()
