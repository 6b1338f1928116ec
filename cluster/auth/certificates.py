"""Making a cluster's authority and its servers' certificate."""

import ipaddress
import secrets
from collections.abc import Iterable
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from mqcluster.protocol.auth.private_files import read_text
from mqcluster.protocol.errors import AccessDenied
from mqcluster.protocol.util.clock import current_clock

AUTHORITY_DAYS = 3650
# A machine whose clock is behind must not find a new certificate to be from the future.
_CLOCK_SLACK = timedelta(days=1)


class Authority(NamedTuple):
    """The cluster's own certificate authority, which signs the servers' certificate."""

    key: ec.EllipticCurvePrivateKey
    certificate: x509.Certificate

    @classmethod
    def new(cls) -> "Authority":
        key = _new_key()
        name = _name(f"mqcluster authority {secrets.token_hex(4)}")
        return cls(key, _sign(_unsigned_certificate(name, key, AUTHORITY_DAYS, authority=True), name, key))

    @classmethod
    def read(cls, path: Path) -> "Authority":
        try:
            key = serialization.load_pem_private_key(read_text(path).encode(), None)
        except (ValueError, TypeError):
            key = None
        if not isinstance(key, ec.EllipticCurvePrivateKey):
            raise AccessDenied(f"{path} is not an authority that mqcluster has made. Restore it from a copy.")
        return cls(key, read_certificates(path)[0])

    def to_pem(self) -> str:
        return to_pem([self.certificate]) + _key_to_pem(self.key)

    def vouch_for(self, successor: "Authority") -> x509.Certificate:
        """Return a certificate with which those who trust only this authority accept what its successor issues."""
        unsigned = _unsigned_certificate(successor.certificate.subject, successor.key, AUTHORITY_DAYS, authority=True)
        return _sign(unsigned, self.certificate.subject, self.key)

    def issue(self, hosts: Iterable[str], days: int, chain: Iterable[x509.Certificate] = ()) -> str:
        """Return the servers' certificate, the chain and a new key, as PEM."""
        key = _new_key()
        unsigned = (
            _unsigned_certificate(_name("mqcluster server"), key, days, authority=False)
            .add_extension(x509.SubjectAlternativeName(map(_host_name, hosts)), critical=False)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        )
        return to_pem([_sign(unsigned, self.certificate.subject, self.key), *chain]) + _key_to_pem(key)


def read_certificates(path: Path) -> list[x509.Certificate]:
    try:
        return x509.load_pem_x509_certificates(read_text(path, private=False).encode())
    except ValueError:
        raise AccessDenied(f"{path} holds no certificate in PEM form. Restore it from a copy.") from None


def hosts_of(certificate: x509.Certificate) -> list[str]:
    """Return the host names and addresses that a certificate is valid for."""
    for extension in certificate.extensions:
        if isinstance(extension.value, x509.SubjectAlternativeName):
            return [str(name.value) for name in extension.value]
    return []


def to_pem(certificates: Iterable[x509.Certificate]) -> str:
    return "".join(certificate.public_bytes(serialization.Encoding.PEM).decode() for certificate in certificates)


def _new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def _key_to_pem(key: ec.EllipticCurvePrivateKey) -> str:
    pem = key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return pem.decode()


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _host_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _unsigned_certificate(
    name: x509.Name, key: ec.EllipticCurvePrivateKey, days: int, *, authority: bool
) -> x509.CertificateBuilder:
    now = current_clock().now()
    usage = x509.KeyUsage(
        digital_signature=True,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=authority,
        crl_sign=authority,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder()
        .subject_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _CLOCK_SLACK)
        .not_valid_after(now + timedelta(days=days))
        .add_extension(x509.BasicConstraints(ca=authority, path_length=None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _sign(unsigned: x509.CertificateBuilder, issuer: x509.Name, key: ec.EllipticCurvePrivateKey) -> x509.Certificate:
    signer = x509.AuthorityKeyIdentifier.from_issuer_public_key(key.public_key())
    return unsigned.issuer_name(issuer).add_extension(signer, critical=False).sign(key, hashes.SHA256())
