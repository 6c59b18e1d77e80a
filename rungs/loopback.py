"""Whether a host is this machine's own, and so out of other machines' reach."""

import ipaddress


def is_loopback(host: str | None) -> bool:
    """For an IP address or `localhost`. No name is looked up, so any other name counts as remote."""
    try:
        address = ipaddress.ip_address(host or "")
    except ValueError:
        return (host or "").lower() == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
