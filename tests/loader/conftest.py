from tests.replica.conftest import run, settings

__all__ = ["run", "settings"]
