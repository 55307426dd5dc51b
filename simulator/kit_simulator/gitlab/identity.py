"""The keys of the instance: the ID token signing key, and a private certificate authority for TLS.

Tokens and certificates use the system time, not the simulator's clock, because the libraries that verify them do.
"""

import ipaddress
import secrets
import threading
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path

import jwt
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from kit_simulator.gitlab.encoding import Json
from kit_simulator.gitlab.users import User


@dataclass(frozen=True)
class OAuthApplication:
    redirect_uri: str
    client_id: str = field(default_factory=lambda: secrets.token_hex(32))
    client_secret: str = field(default_factory=lambda: "gloas-" + secrets.token_hex(32), repr=False)


@dataclass(frozen=True)
class AuthorizationGrant:
    """The authorization request that an unredeemed OAuth code stands for."""

    application: OAuthApplication
    user: User
    scopes: list[str]
    nonce: str | None
    challenge: str | None
    challenge_method: str


class IdentityProvider:
    def __init__(self) -> None:
        self.applications: dict[str, OAuthApplication] = {}
        self.grants: dict[str, AuthorizationGrant] = {}
        self._key: tuple[str, rsa.RSAPrivateKey] | None = None
        self._lock = threading.Lock()

    def rotate_key(self) -> None:
        self._key = None

    def get_public_keys(self) -> Json:
        """Return the JSON Web Key Set."""
        key_id, key = self._get_signing_key()
        public_jwk = jwt.algorithms.RSAAlgorithm.to_jwk(key.public_key(), as_dict=True)
        return {
            "keys": [
                {"kty": "RSA", "kid": key_id, "e": public_jwk["e"], "n": public_jwk["n"], "use": "sig", "alg": "RS256"}
            ]
        }

    def sign_token(self, claims: Json, lifetime_seconds: int) -> str:
        key_id, key = self._get_signing_key()
        now = int(time.time())
        return jwt.encode(
            {"iat": now, "exp": now + lifetime_seconds} | claims, jwt.Key.load(key, "RS256"), "RS256", {"kid": key_id}
        )

    def _get_signing_key(self) -> tuple[str, rsa.RSAPrivateKey]:
        """Return the key ID and the private key."""
        # Generated lazily, because RSA key generation takes longer than the rest of startup.
        with self._lock:
            self._key = self._key or (secrets.token_urlsafe(32), rsa.generate_private_key(65537, 2048))
            return self._key


def write_certificates(directory: Path, host: str) -> tuple[Path, Path]:
    """Create a certificate authority and a server certificate for `host` in `directory`.

    Returns the path of the CA certificate, and the path of a PEM file with the server's key and certificate.
    """
    ca_key = ec.generate_private_key(ec.SECP256R1())
    server_key = ec.generate_private_key(ec.SECP256R1())
    now = datetime.now(UTC)
    issuer = x509.Name.from_rfc4514_string("CN=Simulated GitLab CA")

    def issue_certificate(
        subject: x509.Name, key: ec.EllipticCurvePrivateKey, *extensions: x509.ExtensionType
    ) -> bytes:
        serial = x509.random_serial_number()
        day = timedelta(days=1)
        builder = x509.CertificateBuilder(issuer, subject, key.public_key(), serial, now - day, now + 365 * day)
        key_ids = (
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key()),
        )
        for extension in (*extensions, *key_ids):
            builder = builder.add_extension(extension, critical=isinstance(extension, x509.BasicConstraints))
        return builder.sign(ca_key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)

    try:
        host_name: x509.GeneralName = x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        host_name = x509.DNSName(host)
    ca_key_usage = x509.KeyUsage(
        digital_signature=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=True,
        crl_sign=True,
        encipher_only=False,
        decipher_only=False,
    )
    ca_file = directory / "ca.pem"
    server_file = directory / "server.pem"
    ca_file.write_bytes(issue_certificate(issuer, ca_key, x509.BasicConstraints(True, 0), ca_key_usage))
    key = server_key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    subject = x509.Name.from_rfc4514_string("CN=Simulated GitLab")
    server_file.write_bytes(key + issue_certificate(subject, server_key, x509.SubjectAlternativeName([host_name])))
    return ca_file, server_file
