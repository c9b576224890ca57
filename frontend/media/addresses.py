"""The guard against SSRF: which hosts a request may make the server fetch from."""

from collections.abc import Iterable
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address

from ..errors import ImageFetchFailed

NAT64 = IPv6Network("64:ff9b::/96")
GLOBAL_UNICAST = IPv6Network("2000::/3")


def is_public(address: str) -> bool:
    """False also for a spelling that resolvers disagree on, such as 127.1 or 0177.0.0.1."""
    try:
        ip = ip_address(address)
    except ValueError:
        return False
    if isinstance(ip, IPv6Address):
        translated = IPv4Address(ip.packed[-4:]) if ip in NAT64 else None
        if inner := ip.ipv4_mapped or ip.sixtofour or translated:
            return is_public(str(inner))
        return ip in GLOBAL_UNICAST and ip.is_global
    return ip.is_global and not ip.is_multicast


class HostGuard:
    """Allows any public address or, given an allowlist, only its hosts, which may be private."""

    def __init__(self, allowed_hosts: Iterable[str] | None) -> None:
        self._allowed = None if allowed_hosts is None else set(map(_canonical, allowed_hosts))

    def check_host(self, host: str) -> None:
        if self._allowed is not None and _canonical(host) not in self._allowed:
            raise ImageFetchFailed(
                f"The server may not fetch from {host:.200}. Send the image as a data URL, or add "
                "that host to --allowed-media-domains."
            )
        if ":" in host or host.replace(".", "").isdigit():  # IP literals bypass the resolver
            self.check_addresses(host, [host])

    def check_addresses(self, host: str, addresses: Iterable[str]) -> None:
        if self._allowed is None and not all(map(is_public, addresses)):
            raise ImageFetchFailed(
                f"{host:.200} is not a public address. Send the image as a data URL, or start the "
                "server with that host in --allowed-media-domains."
            )


def _canonical(host: str) -> str:
    return host.lower().strip("[]").rstrip(".")
