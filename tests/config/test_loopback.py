"""Which hosts count as this machine's own. Nothing here is contacted."""

import pytest

from fallback_ladder.rungs.loopback import is_loopback


@pytest.mark.parametrize("host", ["127.0.0.1", "127.8.9.10", "::1", "::ffff:127.0.0.1", "localhost", "LocalHost"])
def test_loopback(host):
    assert is_loopback(host)


@pytest.mark.parametrize("host", [None, "", "0.0.0.0", "::", "192.0.2.1", "::ffff:192.0.2.1", "localhost.example.com"])
def test_not_loopback(host):
    assert not is_loopback(host)
