"""A throwaway certificate authority, and a certificate for loopback."""

from types import SimpleNamespace

import trustme


def issue(directory):
    """The paths of the authority's certificate (`ca`), and of the server's `cert` and `key`."""
    authority = trustme.CA()
    server = authority.issue_cert("127.0.0.1", "localhost")
    paths = SimpleNamespace(**{name: str(directory / f"{name}.pem") for name in ("ca", "cert", "key")})
    authority.cert_pem.write_to_path(paths.ca)
    server.cert_chain_pems[0].write_to_path(paths.cert)
    server.private_key_pem.write_to_path(paths.key)
    return paths
