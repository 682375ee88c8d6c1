"""Signing packages, and making the keys for it."""

from __future__ import annotations

import contextlib
import os
import re
import stat
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from sdk import keys, signatures
from sdk.errors import InputError, PackageError
from sdk.full_disk import write_failure
from sdk.keys import Key, Passphrase
from sdk.memory import as_bytes
from sdk.package import Package
from sdk.package_writing import write_members
from sdk.signatures import MAX_SIGNERS, SIGNATURES, Signature
from sdk.text import printable, quoted

# Folders, and what macOS adds to a zip. Signing leaves them out.
LITTER = re.compile(r"/$|(^|/)(__MACOSX/|\.DS_Store$|\._[^/]*$)")


@dataclass(frozen=True)
class Signers:
    """Fingerprints: of the key just used, of other signers, and of those that no longer hold."""

    added: str
    kept: tuple[str, ...]
    dropped: tuple[str, ...]


def sign_package(
    path: str | os.PathLike[str],
    key: Key,
    output: str | os.PathLike[str] | None = None,
    *,
    passphrase: Passphrase = None,
) -> Signers:
    """Check a package and add a signature to it, without running any of its code.

    Args:
        path: The package. Signatures of other keys stay if they still hold.
        key: An Ed25519 private key: a path, its text or bytes, or a ``cryptography`` object.
        output: Where to write the signed package; by default, over ``path``.
        passphrase: For an encrypted key.
    """
    if not isinstance(output, (str, os.PathLike, type(None))):
        raise InputError(f"Expected a path as the output, got {type(output).__name__}.")
    with Package(path) as package:
        signer = keys.private_key(key, passphrase)
        _require_only_listed_members(package)
        members = package.read(package.manifest.members)
        earlier = []
        with contextlib.suppress(PackageError):  # Unreadable signatures are as good as none.
            earlier = package.read_signatures()
    message = signatures.message_for(package.manifest_bytes)
    own = Signature(signer.public_key().public_bytes_raw(), signer.sign(message))
    others = [signature for signature in earlier if signature.public_key != own.public_key]
    kept = [signature for signature in others if signature.holds_for(message)]
    if len(kept) >= MAX_SIGNERS:
        raise PackageError(
            f"{package.name} already has {MAX_SIGNERS} signers, which is the limit. "
            f"Remove them with `zip -d PACKAGE {SIGNATURES}`."
        )
    # Sorted, so that the file does not depend on who signed first.
    text = signatures.serialize(sorted([own, *kept], key=lambda each: each.public_key))
    destination = Path(path if output is None else output)
    _protect_key(key, destination)
    mode = permissions_of(Path(path))
    write_members(
        destination, package.manifest_bytes, {**members, SIGNATURES: as_bytes(text)}, mode
    )
    dropped = tuple(signature.signer for signature in others if signature not in kept)
    return Signers(own.signer, tuple(signature.signer for signature in kept), dropped)


def generate_keys(path: str | os.PathLike[str], *, passphrase: Passphrase = None) -> str:
    """Write a new private key to ``path`` and its public key to ``path`` + ".pub", both as PEM.

    Returns the fingerprint. An existing file is never replaced.
    """
    keys.require_cryptography("Making a key")
    from cryptography.hazmat.primitives import serialization as form
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    if not isinstance(path, (str, os.PathLike)):
        raise InputError(f"Expected a path for the new key, got {type(path).__name__}.")
    secret = keys.passphrase_bytes(passphrase)
    key = Ed25519PrivateKey.generate()
    encryption = form.BestAvailableEncryption(secret) if secret else form.NoEncryption()
    private = key.private_bytes(form.Encoding.PEM, form.PrivateFormat.PKCS8, encryption)
    public = key.public_key().public_bytes(
        form.Encoding.PEM, form.PublicFormat.SubjectPublicKeyInfo
    )
    name = os.fsdecode(path)
    with contextlib.ExitStack() as undo:
        _write_new(name, private, 0o600, undo)
        _write_new(f"{name}.pub", public, 0o644, undo)
        undo.pop_all()
    return keys.fingerprint(key.public_key().public_bytes_raw())


def _write_new(name: str, content: bytes, mode: int, undo: contextlib.ExitStack) -> None:
    try:
        with open(name, "xb", opener=partial(os.open, mode=mode)) as file:
            undo.callback(os.unlink, name)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
    except FileExistsError as error:
        raise InputError(
            f"{printable(name)} exists, and a key never replaces a file. Choose another name."
        ) from error
    except (OSError, ValueError) as error:
        problem = f"Cannot write the key {printable(name)}"
        raise InputError(f"{problem}: {write_failure(error)}") from error


def _require_only_listed_members(package: Package) -> None:
    if extra := [name for name in package.unlisted_members() if not LITTER.search(name)]:
        raise PackageError(
            f"{package.name} holds {quoted(extra[:5])}, which its manifest does not list and a "
            "signature would not cover. Remove that with `zip -d PACKAGE NAME`, then sign."
        )


def _protect_key(key: Key, destination: Path) -> None:
    source = keys.key_path(key)
    if source is not None and os.path.realpath(source) == os.path.realpath(destination):
        raise InputError(f"The output {printable(str(source))} is the key. Choose another name.")


def permissions_of(path: Path) -> int | None:
    try:
        return stat.S_IMODE(path.stat().st_mode) & 0o777
    except (OSError, ValueError):
        return None
