"""`mqcluster relay`: sending the rows of a database's outbox."""

import click

from mqcluster.cli.io.logs import logged
from mqcluster.cli.options import DURATION, examples, setting
from mqcluster.cli.runtime.running import server_options
from mqcluster.client.bridge.blocking import connect
from mqcluster.relaying.service import relay_until_signalled


@click.command(epilog=examples("MQCLUSTER_DATABASE=postgresql+psycopg://shop@db/shop mqcluster relay"))
@setting("--database", metavar="URL", required=True, help="An SQLAlchemy URL. Put one with a password in the variable.")
@click.option("--table", default="mqcluster_outbox", show_default=True, help="The outbox's table.")
@click.option("--poll", type=DURATION, default="100ms", show_default=True, help="How often to look at an empty one.")
@server_options
@logged
def relay(database: str, table: str, poll: float, servers: tuple[str, ...], timeout: float) -> None:
    """Send the messages that programs commit to an outbox table. It is safe to run several."""
    try:
        import sqlalchemy
    except ModuleNotFoundError:
        raise click.ClickException("the relay needs SQLAlchemy. Run: pip install sqlalchemy") from None
    from mqcluster.outbox import Outbox

    try:
        engine = sqlalchemy.create_engine(database, pool_pre_ping=True)
        relay_until_signalled(
            lambda: connect(servers, timeout=timeout),
            lambda client, stop: Outbox(name=table).relay(engine, client, stop=stop, poll=poll),
        )
    except (sqlalchemy.exc.SQLAlchemyError, ModuleNotFoundError) as error:
        cause = str(getattr(error, "orig", error)).partition("\n")[0]
        raise click.ClickException(
            f"cannot use the outbox: {cause}. Check --database and its driver, and that Outbox.create has run."
        ) from None
