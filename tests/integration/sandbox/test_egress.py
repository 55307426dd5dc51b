"""The egress policy, and the settings that configure it. No test here opens a connection."""

from ipaddress import ip_network

import pytest

from kit_core.errors import KitError
from kit_core.policy.egress import EgressPolicy, HostPattern
from kit_core.settings import load_settings
from kit_worker.sandbox import SandboxSettings

NON_PUBLIC_ADDRESSES = """
    127.0.0.1 127.9.9.9 0.0.0.0 10.1.2.3 172.16.0.1 172.31.255.255 192.168.1.1 169.254.1.1 100.64.0.1 100.127.0.1
    198.18.0.1 224.0.0.1 255.255.255.255 :: ::1 fe80::1%eth0 fd00::1 ff02::1 ::ffff:10.0.0.1 ::ffff:203.0.113.1
    ::10.0.0.1 64:ff9b::10.0.0.1 2002:a00:1::1
"""
PUBLIC_ADDRESSES = "172.32.0.1 100.128.0.1 192.0.2.1 198.51.100.1 203.0.113.1 2001:db8::1 64:ff9b::203.0.113.1"


@pytest.mark.parametrize("address", NON_PUBLIC_ADDRESSES.split())
def test_non_public_address_is_denied_even_if_every_host_is_allowed(address):
    assert "KIT_SANDBOX_ALLOW_NETWORKS" in EgressPolicy([HostPattern("*")]).get_address_denial(address, address)


@pytest.mark.parametrize("address", PUBLIC_ADDRESSES.split())
def test_public_or_documentation_address_is_allowed(address):
    assert EgressPolicy().get_address_denial("pypi.org", address) is None


def test_operator_can_allow_a_private_network_or_address():
    policy = EgressPolicy(
        [HostPattern.parse("nexus.corp"), HostPattern.parse("192.168.0.9:8081")], [ip_network("10.1.0.0/16")]
    )
    assert policy.get_address_denial("nexus.corp", "10.1.2.3") is None
    assert policy.get_address_denial("nexus.corp", "10.2.2.3")
    assert policy.get_address_denial("192.168.0.9", "192.168.0.9") is None
    assert policy.get_address_denial("nexus.corp", "192.168.0.9")


@pytest.mark.parametrize(
    ("target", "is_allowed"),
    [
        ("pypi.org:443", True),
        ("PyPI.org.:80", True),
        ("pypi.org:22", False),
        ("pypi.org.example.net:443", False),
        ("sub.pypi.org:443", False),
        ("a.b.example.com:443", True),
        ("example.com:443", False),
        ("notexample.com:443", False),
        ("nexus.corp:8081", True),
        ("nexus.corp:443", False),
        ("[2001:db8:0::1]:443", True),
    ],
)
def test_only_listed_hosts_and_ports_are_allowed(monkeypatch, target, is_allowed):
    monkeypatch.setenv("KIT_SANDBOX_ALLOW_HOSTS", "*.Example.com, nexus.corp:8081\n[2001:db8::1]")
    host = HostPattern.parse(target)
    denial = load_settings(SandboxSettings).build_egress_policy().get_host_denial(host.name, host.port)
    assert (denial is None) == is_allowed


def test_public_registries_can_be_disabled():
    policy = SandboxSettings(sandbox_allow_public_registries=False).build_egress_policy()
    assert policy.get_host_denial("pypi.org", 443)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("KIT_SANDBOX_ALLOW_HOSTS", "https://example.com"),
        ("KIT_SANDBOX_ALLOW_HOSTS", "*example.com"),
        ("KIT_SANDBOX_ALLOW_HOSTS", "example.com:70000"),
        ("KIT_SANDBOX_ALLOW_NETWORKS", "10.0.0.0/40"),
        ("KIT_REGISTRIES", '{"a": {"url": "https://user:hunter2@example.com", "projects": "*"}}'),
        ("KIT_REGISTRIES", '{"a": {"url": "https://example.com", "token": "hunter2"}}'),
    ],
)
def test_error_names_the_invalid_setting_without_its_secret(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(KitError, match=name) as exception_info:
        load_settings(SandboxSettings)
    assert "hunter2" not in str(exception_info.value)
