"""Makes a cluster's certificate authority and a certificate for each role."""

from datetime import UTC, datetime, timedelta
from typing import get_args

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from layerline.rpc.tls import Certificates, Role

VALIDITY = timedelta(days=365)
_CLOCK_SKEW = timedelta(days=1)


def issue(
    cluster: str, now: datetime | None = None, validity: timedelta = VALIDITY
) -> dict[Role, Certificates]:
    """Returns each role's certificates under a new authority.

    The authority's key is thrown away, so nobody can issue more under it.
    """
    start = now or datetime.now(UTC)
    signer, serial = ec.generate_private_key(ec.SECP256R1()), x509.random_serial_number()
    # No two authorities share a name, so that a verifier that trusts both cannot pick the wrong one.
    issuer = _name(cluster, f"authority {serial:x}")

    def unsigned(subject: x509.Name, key: ec.EllipticCurvePrivateKey) -> x509.CertificateBuilder:
        basis = x509.CertificateBuilder(
            issuer, subject, key.public_key(), x509.random_serial_number()
        ).add_extension(x509.BasicConstraints(ca=key is signer, path_length=None), critical=True)
        return basis.not_valid_before(start - _CLOCK_SKEW).not_valid_after(start + validity)

    def signed(certificate: x509.CertificateBuilder) -> str:
        return certificate.sign(signer, hashes.SHA256()).public_bytes(Encoding.PEM).decode()

    authority = signed(unsigned(issuer, signer))

    def for_role(role: Role) -> Certificates:
        key = ec.generate_private_key(ec.SECP256R1())
        uses = [ExtendedKeyUsageOID.CLIENT_AUTH, ExtendedKeyUsageOID.SERVER_AUTH]
        certificate = (
            unsigned(_name(cluster, role), key)
            .add_extension(x509.SubjectAlternativeName([x509.DNSName(role)]), critical=False)
            .add_extension(x509.ExtendedKeyUsage(uses), critical=False)
        )
        private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        return Certificates(authorities=authority, certificate=signed(certificate), key=private.decode())

    return {role: for_role(role) for role in get_args(Role)}


def _name(cluster: str, common: str) -> x509.Name:
    units = [x509.NameAttribute(NameOID.ORGANIZATIONAL_UNIT_NAME, part) for part in cluster.split("/")]
    return x509.Name([*units, x509.NameAttribute(NameOID.COMMON_NAME, common)])
