"""One of the bank's two databases: a balance, and a row for each transaction that it has dealt with."""

import sqlite3
from contextlib import closing

from faultsuite.values import pick

# A transfer of nothing may be decided either way by anyone, so contradicting decisions can race on it.
_AMOUNTS = (0, 0, 1, 20, 300, 4000, 50_000)


def amount_of(value):
    return pick(value, _AMOUNTS)


class Ledger:
    """One account's database."""

    def __init__(self, path):
        # A paused child may hold the lock. Only processes die here, so nothing needs syncing.
        self._db = sqlite3.connect(path, timeout=600, isolation_level="IMMEDIATE")
        self._db.execute("PRAGMA synchronous = OFF")

    def create(self, balance):
        self._db.executescript(f"""
            PRAGMA journal_mode = WAL;
            CREATE TABLE account AS SELECT {balance:d} AS balance;
            CREATE TABLE transfers (id TEXT PRIMARY KEY, value TEXT, made INTEGER);
        """)

    def claim(self, transaction_id, value, change):
        """Change the balance, or with None rule that out, unless the id is taken. Return whether it was ever made."""
        with self._db as db:
            row = (transaction_id, value, change is not None)
            if db.execute("INSERT OR IGNORE INTO transfers VALUES (?, ?, ?)", row).rowcount and change:
                db.execute("UPDATE account SET balance = balance + ?", [change])
            return bool(db.execute("SELECT made FROM transfers WHERE id = ?", [transaction_id]).fetchone()[0])

    def balance(self):
        return self._db.execute("SELECT balance FROM account").fetchone()[0]

    def transfers(self):
        return [value for (value,) in self._db.execute("SELECT value FROM transfers WHERE made")]

    def close(self):
        self._db.close()


def read_books(debits_path, credits_path):
    with closing(Ledger(debits_path)) as debits, closing(Ledger(credits_path)) as credits:
        balances = [debits.balance(), credits.balance()]
        return {"debited": debits.transfers(), "credited": credits.transfers(), "balances": balances}
