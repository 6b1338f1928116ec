"""`mqcluster txn`: listing and deciding open transactions."""

import click

from mqcluster.cli.io.listing import show_pages
from mqcluster.cli.io.terminal import one_line, say
from mqcluster.cli.options import examples, json_option, yes_option
from mqcluster.cli.runtime.running import ask_at_terminal, client_command
from mqcluster.client.client import Client
from mqcluster.client.json_forms import transaction_json

_ID = "5f3a9c0e00000000000001b4"
_id_argument = click.argument("transaction_id", metavar="ID")


@click.group(epilog=examples("mqcluster txn list", f"mqcluster txn commit {_ID}"))
def txn() -> None:
    """List and decide the transactions that their producers have left open."""


@txn.command("list", epilog=examples("mqcluster txn list --json"))
@json_option
@client_command
async def list_transactions(client: Client, as_json: bool) -> None:
    """List the undecided and the parked transactions. --json has their messages too, one object a line."""
    pages = client.admin.transaction_pages()
    columns = ("id", "state", "checks", "producer_group", "topic", "stored_at")
    await show_pages(
        pages, transaction_json, columns, as_json=as_json, if_empty="No transaction is undecided or parked."
    )


@txn.command(epilog=examples(f"mqcluster txn commit {_ID}"))
@_id_argument
@yes_option
@client_command
async def commit(client: Client, transaction_id: str, yes: bool) -> None:
    """Commit a transaction, so that its message is delivered. It fails if it was rolled back."""
    await ask_at_terminal(f"Commit transaction {one_line(transaction_id)}? That is final.", yes=yes)
    await client.admin.commit_transaction(transaction_id)
    say(f"Transaction {transaction_id} is committed.")


@txn.command(epilog=examples(f"mqcluster txn rollback {_ID}"))
@_id_argument
@yes_option
@client_command
async def rollback(client: Client, transaction_id: str, yes: bool) -> None:
    """Roll a transaction back, so that its message is never delivered. It fails if it was committed."""
    await ask_at_terminal(f"Roll back transaction {one_line(transaction_id)}? That is final.", yes=yes)
    await client.admin.rollback_transaction(transaction_id)
    say(f"Transaction {transaction_id} is rolled back.")


@txn.command(epilog=examples(f"mqcluster txn resume {_ID}"))
@_id_argument
@client_command
async def resume(client: Client, transaction_id: str) -> None:
    """Have a parked transaction's producers asked again, from a count of zero."""
    await client.admin.resume_transaction(transaction_id)
    say(f"Transaction {transaction_id} will be checked again.")
