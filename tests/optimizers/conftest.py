from tests.loops.conftest import members
from tests.replica.conftest import run

__all__ = ["members", "run"]
