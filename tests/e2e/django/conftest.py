from tests.outbox.conftest import engine as engine
from tests.outbox.conftest import postgresql as postgresql
