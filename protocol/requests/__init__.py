"""The requests that brokers and name servers answer, and their replies. There is one module for each subject.

`base.py` says how one is declared, and `catalog.py` lists them all. The names exported here are the untyped forms.
"""

from mqcluster.protocol.requests.legacy import ARGUMENTS, Op, Types, check_fields, check_number_rows, read_request
from mqcluster.protocol.views import View

__all__ = ["ARGUMENTS", "Op", "Types", "View", "check_fields", "check_number_rows", "read_request"]
