import subprocess
import sys
from pathlib import Path

from support import PATIENCE_S

EXAMPLES = Path(__file__).parent.parent / "examples"


def output_of(name):
    result = subprocess.run([sys.executable, EXAMPLES / name], capture_output=True, text=True, timeout=2 * PATIENCE_S)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def test_order_timeout():
    assert output_of("order_timeout.py") == [
        "order-1: placed",
        "order-2: placed",
        "order-2: paid",
        "order-1: cancelled, since it was not paid in time",
        "order-1: payment refused, since the order has timed out",
    ]


def test_bank_transfer():
    assert output_of("bank_transfer.py") == [
        "30: debited and committed",
        "500: rolled back, since the balance is too low",
        "20: debited, and then the producer died",
        "5: rolled back, since the checker has given it up",
        "30: credited",
        "20: credited",
        "30: ignored, since it is credited already",
        "20: ignored, since it is credited already",
        "balances: 50 and 50",
    ]


def test_replicated_service():
    assert output_of("replicated_service.py") == ["results: 1 4 9", "killed the leader", "results: 16 25 36"]
