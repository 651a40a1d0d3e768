"""A replica's background contact with the lighthouse, and between its ranks."""

from lighthouse_client.training.driver.link.link import Link

__all__ = ["Link"]
