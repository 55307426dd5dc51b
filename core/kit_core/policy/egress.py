"""Decides which outbound connections a sandbox may open.

The host and port must be on the allow-list, and each address of the host must be public or in an allowed network.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

type Network = IPv4Network | IPv6Network

DEFAULT_PORTS = (80, 443)
_PUBLIC_REGISTRY_NAMES = """
    pypi.org files.pythonhosted.org
    registry.npmjs.org registry.yarnpkg.com repo.yarnpkg.com jsr.io npm.jsr.io nodejs.org
    proxy.golang.org sum.golang.org
    index.crates.io static.crates.io static.rust-lang.org
    repo.maven.apache.org repo1.maven.org plugins.gradle.org plugins-artifacts.gradle.org services.gradle.org
    rubygems.org index.rubygems.org
    repo.packagist.org api.nuget.org repo.hex.pm builds.hex.pm pub.dev hackage.haskell.org cran.r-project.org
    conda.anaconda.org cache.nixos.org devenv.cachix.org
    deb.debian.org archive.ubuntu.com security.ubuntu.com dl-cdn.alpinelinux.org
"""

# The ranges are listed explicitly, because `is_global` differs between Python releases and rejects the documentation
# ranges, which some networks use for their mirrors. Each key is the description that a denial uses.
_NON_PUBLIC_CIDRS = frozendict(
    {
        "a loopback": "127.0.0.0/8 ::1/128",
        "a private": "10.0.0.0/8 172.16.0.0/12 192.168.0.0/16 100.64.0.0/10 fc00::/7 fec0::/10 168.63.129.16/32",
        "a link-local": "169.254.0.0/16 fe80::/10",
        "a multicast": "224.0.0.0/4 ff00::/8",
        "a reserved": "0.0.0.0/8 192.0.0.0/24 192.88.99.0/24 198.18.0.0/15 240.0.0.0/4 100::/64",
        "an IPv4-in-IPv6": "::/96 ::ffff:0:0/96 ::ffff:0:0:0/96 64:ff9b:1::/48 2001::/32 2002::/16",
    }
)
_NON_PUBLIC_NETWORKS = tuple(
    (ip_network(cidr), description) for description, cidrs in _NON_PUBLIC_CIDRS.items() for cidr in cidrs.split()
)
_NAT64_NETWORK = IPv6Network("64:ff9b::/96")
_HOST_NAME_REGEX = r"[a-z0-9_-]{1,63}(?:\.[a-z0-9_-]{1,63}){0,20}"
_HOST_PATTERN_REGEX = re.compile(
    rf"(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<name>\*|(?:\*\.)?{_HOST_NAME_REGEX})\.?)(?::(?P<port>[0-9]{{1,5}}))?"
)


@dataclass(frozen=True, slots=True)
class HostPattern:
    """A host name, an IP address, `*.domain` or `*`. Without a `port`, it covers `DEFAULT_PORTS`."""

    name: str
    port: int | None = None

    @classmethod
    def parse(cls, text: str) -> HostPattern:
        """Parse `text` as `host` or `host:port`, and normalize the host. Raises ValueError if it is malformed."""
        match = _HOST_PATTERN_REGEX.fullmatch(text.lower())
        if not match or not 0 < int(match["port"] or 1) < 65536:
            raise ValueError(f"{text[:80]!r} is not a host such as example.com, *.example.com or example.com:8443")
        name = str(IPv6Address(match["ipv6"])) if match["ipv6"] else match["name"]
        return cls(name, int(match["port"]) if match["port"] else None)

    def matches_name(self, name: str) -> bool:
        return name.endswith(self.name[1:]) if self.name.startswith("*") else name == self.name

    def matches_port(self, port: int) -> bool:
        return port == self.port if self.port else port in DEFAULT_PORTS

    def __str__(self) -> str:
        name = f"[{self.name}]" if ":" in self.name else self.name
        return f"{name}:{self.port}" if self.port else name


DEFAULT_REGISTRY_HOSTS = tuple(map(HostPattern, _PUBLIC_REGISTRY_NAMES.split()))


@dataclass(frozen=True, slots=True)
class EgressPolicy:
    """The allowed `hosts`, and the non-public `networks` that those hosts may resolve to."""

    hosts: Sequence[HostPattern] = DEFAULT_REGISTRY_HOSTS
    networks: Sequence[Network] = ()

    def get_host_denial(self, name: str, port: int) -> str | None:
        """Return the message for the agent if the host `name` is not allowed on `port`, else None."""
        patterns = [pattern for pattern in self.hosts if pattern.matches_name(name)]
        if any(pattern.matches_port(port) for pattern in patterns):
            return None
        missing_pattern = HostPattern(name, None if port in DEFAULT_PORTS and not patterns else port)
        return f"{missing_pattern} is not on the allow-list; the operator can add it to KIT_SANDBOX_ALLOW_HOSTS"

    def get_address_denial(self, name: str, address: str) -> str | None:
        """Return the message for the agent if the host `name` may not be reached at `address`, else None.

        `name` must already have passed `get_host_denial`.
        """
        ip = ip_address(address.partition("%")[0])
        if ip in _NAT64_NETWORK:  # On an IPv6-only network, every IPv4 host resolves to a NAT64 address.
            ip = IPv4Address(int(ip) & 0xFFFFFFFF)
        description = next((description for network, description in _NON_PUBLIC_NETWORKS if ip in network), None)
        is_listed_address = name == str(ip) and any(pattern.name == name for pattern in self.hosts)
        if description is None or is_listed_address or any(ip in network for network in self.networks):
            return None
        return f"{name} is at {description} address; the operator can add its network to KIT_SANDBOX_ALLOW_NETWORKS"
