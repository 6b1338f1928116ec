from tests.cli.conftest import mq as mq
from tests.cli.conftest import shared_broker as shared_broker
from tests.cli.conftest import shell as shell
from tests.cli.conftest import topic as topic
