import pytest

from lighthouse_client.errors import LighthouseError
from lighthouse_client.net.address import ENVIRONMENT_VARIABLE, advertised_host, join_address, split_address

URL = "http://127.0.0.1:29510"


@pytest.fixture(autouse=True)
def no_setting(monkeypatch):
    monkeypatch.delenv(ENVIRONMENT_VARIABLE, raising=False)


@pytest.mark.parametrize(
    ("url", "host"),
    [(URL, "127.0.0.1"), (" 127.0.0.1\n", "127.0.0.1"), ("https://[::1]/prefix/", "::1"), ("[::1]:29510", "::1")],
)
def test_the_default_is_the_address_that_leads_to_the_lighthouse(url, host):
    assert advertised_host(None, url) == host


def test_the_argument_comes_before_the_environment(monkeypatch):
    monkeypatch.setenv(ENVIRONMENT_VARIABLE, " [::1]\n")
    assert advertised_host(None, URL) == "::1"
    assert advertised_host("127.0.0.2", URL) == "127.0.0.2"


def test_a_blank_setting_is_no_setting(monkeypatch):
    monkeypatch.setenv(ENVIRONMENT_VARIABLE, " ")
    assert advertised_host("", URL) == "127.0.0.1"


def test_a_name_is_resolved_so_that_peers_need_not():
    assert advertised_host("localhost", URL) in ("127.0.0.1", "::1")


@pytest.mark.parametrize("value", ["192.0.2.77", "0.0.0.0", "[::]", "a" * 300])
def test_an_address_that_peers_cannot_use_is_refused_by_name(monkeypatch, value):
    monkeypatch.setenv(ENVIRONMENT_VARIABLE, value)
    with pytest.raises(LighthouseError, match=f"{ENVIRONMENT_VARIABLE} is .*not an address of this machine"):
        advertised_host(None, URL)


def test_a_url_that_leads_nowhere_points_to_the_setting():
    with pytest.raises(LighthouseError, match=ENVIRONMENT_VARIABLE):
        advertised_host(None, "http://[::1")


@pytest.mark.parametrize("host", ["127.0.0.1", "::1", "node-3"])
def test_addresses_round_trip(host):
    assert split_address(join_address(host, 80)) == (host, 80)
