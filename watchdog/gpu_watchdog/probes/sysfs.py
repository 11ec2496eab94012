"""Reads the small files of sys/ and proc/, any of which may be absent, or fail on read while a device resets."""

import os
from pathlib import Path


def read_bytes(path: Path | str, limit: int = 16_384) -> bytes | None:
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, limit)
        finally:
            os.close(descriptor)
    except OSError:
        return None


def read_text(path: Path | str) -> str | None:
    return (read_bytes(path) or b"").decode(errors="replace").strip() or None


def read_number(path: Path | str, base: int = 10) -> int | None:
    try:
        return int(read_bytes(path) or b"", base)
    except ValueError:
        return None


def read_link(path: Path | str) -> str | None:
    """The last part of its target."""
    try:
        return os.readlink(path).rpartition("/")[2]  # noqa: PTH115 - a Path costs more than the call
    except OSError:
        return None


def list_folder(path: Path | str) -> list[str]:
    try:
        return sorted(os.listdir(path))  # noqa: PTH208
    except OSError:
        return []
