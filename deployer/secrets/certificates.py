"""The private CA, and the checks on a user's own certificate."""

import ipaddress
import secrets
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from deployer.errors import BadInput
from deployer.secrets.state import KeyPair, State
from deployer.secrets.tls import SERVER, is_near_expiry
from deployer.spec.document import read_text
from deployer.spec.model import Tls

_CA_LIFE, _LEAF_LIFE = timedelta(days=3650), timedelta(days=825)  # the most that Apple's clients accept


def new_authority(cluster: str, before: KeyPair | None = None) -> KeyPair:
    """The CA before it vouches for it, so that clients which trust only that one keep working."""
    key, name = ec.generate_private_key(ec.SECP256R1()), f"mqdeploy {cluster} CA {secrets.token_hex(4)}"
    endorsement = _issue(name, (), before, key).cert if before else ""
    return _issue(name, (), None, key).model_copy(update={"endorsement": endorsement})


def ensure_certificates(cluster: str, state: State, wanted: Mapping[str, Sequence[str]]) -> None:
    """Issue those that are missing, near expiry, short of a name or from a retiring CA."""
    if not state.authorities:
        state.authorities.append(new_authority(cluster))
    signer = state.authorities[state.signer]
    for title, names in wanted.items():
        have = state.certificates.get(title)
        current = (
            have
            and _parse(have.cert).issuer == _parse(signer.cert).subject
            and set(names) <= set(names_in(have.cert))
            and not is_near_expiry(have)
        )
        if not current:
            leaf = _issue(title.removeprefix("user:").encode()[:64].decode(errors="ignore"), names, signer)
            state.certificates[title] = leaf.model_copy(
                update={"cert": leaf.cert + signer.endorsement * (title == SERVER)}
            )


def own_certificate(tls: Tls, needed: Iterable[str]) -> KeyPair:
    """The user's files, once they are known to work for clients that call the cluster by `needed`."""
    assert tls.cert and tls.key
    pair = KeyPair(cert=read_text(tls.cert).replace("\r", ""), key=read_text(tls.key).replace("\r", ""))
    try:
        chain = x509.load_pem_x509_certificates(pair.cert.encode())
    except ValueError:
        raise BadInput(f"{tls.cert}: not a PEM certificate; convert it with `openssl x509`.") from None
    try:
        key = serialization.load_pem_private_key(pair.key.encode(), None)
    except (ValueError, TypeError):
        raise BadInput(f"{tls.key}: not an unencrypted PEM key; convert it with `openssl pkey`.") from None
    leaf, names, problems = chain[0], names_in(pair.cert), []
    if key.public_key() != leaf.public_key():
        problems.append(f"{tls.key}: this key does not match the certificate {tls.cert}; give the matching pair.")
    if leaf.not_valid_after_utc < datetime.now(UTC):
        problems.append(f"{tls.cert}: expired on {leaf.not_valid_after_utc:%Y-%m-%d}; renew it.")
    if leaf.not_valid_before_utc > datetime.now(UTC):
        problems.append(f"{tls.cert}: not valid before {leaf.not_valid_before_utc:%Y-%m-%d %H:%M}; check the clock.")
    if missing := [name for name in needed if name not in names and f"*.{name.partition('.')[2]}" not in names]:
        problems.append(
            f"{tls.cert}: not valid for the name {', '.join(missing)}, only for {', '.join(names) or 'none'}; "
            "reissue it, or list the names that clients use in tls.names."
        )
    if tls.ca and not _signed(chain[-1], read_text(tls.ca)):
        problems.append(f"{tls.ca}: did not sign {tls.cert}; give its CA, and put intermediates in the cert file.")
    if problems:
        raise BadInput("\n".join(problems))
    return pair.model_copy(update={"expires": int(leaf.not_valid_after_utc.timestamp())})


def names_in(pem: str) -> list[str]:
    try:
        return [
            str(name.value)
            for name in _parse(pem).extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        ]
    except x509.ExtensionNotFound:
        return []


def _parse(pem: str) -> x509.Certificate:
    return x509.load_pem_x509_certificate(pem.encode())


def _signed(certificate: x509.Certificate, authorities: str) -> bool:
    try:
        candidates = x509.load_pem_x509_certificates(authorities.encode())
    except ValueError:
        return False
    for authority in candidates:
        try:
            certificate.verify_directly_issued_by(authority)
        except (ValueError, TypeError, InvalidSignature):
            continue
        return True
    return False


def _general_name(name: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(name))
    except ValueError:
        return x509.DNSName(name)


def _issue(
    common_name: str, names: Sequence[str], signer: KeyPair | None, ca_key: ec.EllipticCurvePrivateKey | None = None
) -> KeyPair:
    """A CA for `ca_key`, or else a leaf. A leaf with no names is for a client."""
    key = ca_key or ec.generate_private_key(ec.SECP256R1())
    signing_key = serialization.load_pem_private_key(signer.key.encode(), None) if signer else key
    assert isinstance(signing_key, ec.EllipticCurvePrivateKey)
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])
    now, is_ca = datetime.now(UTC), ca_key is not None
    end = now - timedelta(days=1) + (_CA_LIFE if is_ca else _LEAF_LIFE)
    builder = (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(_parse(signer.cert).subject if signer else subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))  # for hosts whose clocks lag
        .not_valid_after(end)
        .add_extension(x509.BasicConstraints(ca=is_ca, path_length=None), critical=True)
        # Python 3.13 insists on key usage and both identifiers.
        .add_extension(x509.KeyUsage(True, False, False, False, False, is_ca, is_ca, False, False), critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(signing_key.public_key()), critical=False)
    )
    if not is_ca:
        uses = [ExtendedKeyUsageOID.CLIENT_AUTH] + [ExtendedKeyUsageOID.SERVER_AUTH] * bool(names)
        builder = builder.add_extension(x509.ExtendedKeyUsage(uses), critical=False)
    if names:
        builder = builder.add_extension(x509.SubjectAlternativeName(map(_general_name, names)), critical=False)
    pem = serialization.Encoding.PEM
    return KeyPair(
        cert=builder.sign(signing_key, hashes.SHA256()).public_bytes(pem).decode(),
        key=key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()).decode(),
        expires=int(end.timestamp()),
    )
