"""The on-disk cache of compiled code.

An entry is a checksum and then plain bytes, published by renaming. The cache only ever saves time: an entry that is
damaged, unreadable or open to other users is a miss, and a failure to write is ignored.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import secrets
from collections.abc import Callable, Iterable
from pathlib import Path

import platformdirs

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_ENTRY_NAME = re.compile(r"[0-9a-f]{64}\.\w+(\.[0-9a-f]+\.part)?")


def directory() -> Path:
    return Path(os.environ.get("TKDSL_CACHE_DIR") or platformdirs.user_cache_dir("tkdsl"))


def key_of(*parts: object) -> str:
    """A key for everything that shapes an entry. Each part counts by its `repr`, which must not vary between runs."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def load(kind: str, key: str) -> bytes | None:
    try:
        with open(directory() / f"{key}.{kind}", "rb") as file:
            if not _is_private(os.fstat(file.fileno())):
                return None
            checksum, content = file.read(_CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    return content if checksum == _checksum(kind, key, content) else None


def save(kind: str, key: str, content: bytes) -> None:
    folder = directory()
    draft = folder / f"{key}.{kind}.{secrets.token_hex(8)}.part"
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        with open(draft, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write(_checksum(kind, key, content) + content)
        os.replace(draft, folder / f"{key}.{kind}")
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()


def cached(kind: str, parts: Iterable[object], build: Callable[[], bytes]) -> bytes:
    """What `build` gives, from disk if it has run before for equal `parts`."""
    key = key_of(*parts)
    if (content := load(kind, key)) is None:
        save(kind, key, content := build())
    return content


def entries() -> list[Path]:
    """The cache's own files. Their suffix is their kind; whatever else is in the folder is left alone."""
    try:
        return sorted(path for path in directory().iterdir() if _ENTRY_NAME.fullmatch(path.name))
    except OSError:
        return []


def clear() -> int:
    """Remove every entry, and say how many went."""
    removed = 0
    for path in entries():
        with contextlib.suppress(OSError):
            path.unlink()
            removed += 1
    return removed


@functools.cache
def compiler_version(*packages: str) -> str:
    """Changes whenever a source file under these packages of tkdsl does, so that an edit invalidates entries."""
    digest, root = hashlib.sha256(), Path(__file__).parent.parent
    for package in packages:
        home = root / package if (root / package).is_dir() else root / "tkdsl" / package
        for folder, subfolders, names in os.walk(home):
            subfolders[:] = sorted(name for name in subfolders if name != "__pycache__")
            for name in sorted(name for name in names if name.endswith((".py", ".ll"))):
                with open(os.path.join(folder, name), "rb") as file:
                    digest.update(file.read())
    return digest.hexdigest()


def _checksum(kind: str, key: str, content: bytes) -> bytes:
    return hashlib.sha256(f"{key}.{kind}".encode() + content).digest()


def _is_private(status: os.stat_result) -> bool:
    """Entries are machine code, so one that another user could have written is not to be trusted."""
    return not hasattr(os, "geteuid") or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)
