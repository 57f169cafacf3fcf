"""TLS that is keyed by a token, so that users make no certificate.

Both ends derive the same Ed25519 key from the token, and from it the same self-signed certificate. The client trusts
that one certificate only, so the handshake proves that the server knows the token. Only then does the client send the
token, which proves that it knows it too. Whoever has the token can therefore pose as the server.

Each constant here is part of the protocol: ends that differ in one cannot connect.
"""

from __future__ import annotations

import datetime
import hashlib
import secrets
import ssl
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # Each function imports what it needs of cryptography, so that it loads only where there is a token.
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

# The server name in the handshake says which token the other end has.
CLIENT = "client.safe-external-env.invalid"
OPERATOR = "operator.safe-external-env.invalid"

# Whoever can connect gets the certificate, and can try tokens against it offline.
SHORTEST_PUBLIC_TOKEN = 16

# The widest span that a certificate can state, since a rig with no battery wakes up in 1970.
_VALID_FROM, _VALID_UNTIL = datetime.datetime(1950, 1, 1), datetime.datetime(9999, 12, 31)


def client_context(token: str, server_name: str) -> ssl.SSLContext:
    """Trusts only a server that knows ``token``. Connect with ``server_name``, which is ``CLIENT`` or ``OPERATOR``."""
    context = _context(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=_certificate(_key(token, server_name), server_name).decode())
    return context


def server_context(tokens: dict[str, str]) -> ssl.SSLContext:
    """For one or both of the tokens, by server name. An unknown name gets the first one's certificate."""
    contexts = {name: _server_context(token, name) for name, token in tokens.items()}
    first = next(iter(contexts.values()))

    def select(connection: ssl.SSLObject | ssl.SSLSocket, name: str | None, _: object) -> None:
        connection.context = contexts.get(name or "", first)

    first.sni_callback = select
    return first


def _server_context(token: str, server_name: str) -> ssl.SSLContext:
    from cryptography.hazmat.primitives.serialization import BestAvailableEncryption, Encoding, PrivateFormat

    context = _context(ssl.PROTOCOL_TLS_SERVER)
    context.num_tickets = 0  # No client resumes a session.
    # The ssl module reads a key only from a file. Its password is never stored, so even a file that outlives a
    # crash, or its deleted blocks, tell nothing.
    key, password = _key(token, server_name), secrets.token_hex().encode()
    encrypted = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, BestAvailableEncryption(password))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "encrypted.pem")
        path.write_bytes(_certificate(key, server_name) + encrypted)
        context.load_cert_chain(path, password=password)
    return context


def _context(side: ssl._SSLMethod) -> ssl.SSLContext:
    # Not create_default_context, which trusts the system's authorities, and writes its keys to SSLKEYLOGFILE.
    context = ssl.SSLContext(side)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    return context


def _key(token: str, server_name: str) -> Ed25519PrivateKey:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    secret = token.encode(errors="backslashreplace")
    seed = hashlib.scrypt(secret, salt=server_name.encode(), n=2**15, r=8, p=1, maxmem=2**26, dklen=32)
    return Ed25519PrivateKey.from_private_bytes(seed)


def _certificate(key: Ed25519PrivateKey, server_name: str) -> bytes:
    """In PEM. It is the same at both ends, byte for byte, since an Ed25519 signature has nothing random in it."""
    from cryptography import x509
    from cryptography.hazmat.primitives.serialization import Encoding

    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, server_name)])
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(1)
        .not_valid_before(_VALID_FROM)
        .not_valid_after(_VALID_UNTIL)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(server_name)]), critical=False)
        .sign(key, None)
    )
    return certificate.public_bytes(Encoding.PEM)
