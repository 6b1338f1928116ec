from tests.cli.conftest import shell as shell
