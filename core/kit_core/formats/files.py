"""A project's files as in-memory values, from git or from a directory. Symlinks are not followed; reads are bounded."""

import io
import os
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

from kit_core.domain.diagnostics import Diagnostic
from kit_core.domain.paths import SLOPKIT_DIRECTORY
from kit_core.errors import KitError
from kit_core.formats.diagnostics import InvalidFilesError, ParseError

MAX_FILE_BYTES = 512 * 1024
MAX_FILE_COUNT = 200_000
_REGULAR_FILE_MODE = "100644"
_SYMLINK_MODE = "120000"


class File(Protocol):
    @property
    def mode(self) -> str:
        """The file mode in octal digits, as git prints it."""

    @property
    def data(self) -> bytes: ...


type FileMapping = Mapping[str, File]  # Keyed by the path from the repository root.


class LocalFile(NamedTuple):
    mode: str
    data: bytes


def get_regular_file_data(file: File) -> bytes:
    """Return the data of `file`. Raises `ParseError` for a symlink or submodule, which could leave the repository."""
    if not stat.S_ISREG(int(file.mode, 8)):
        raise ParseError(1, f"symlinks and submodules are not followed in {SLOPKIT_DIRECTORY}/; use a regular file")
    return file.data


def decode_text(data: bytes) -> str:
    """Decode `data` as UTF-8, with LF line endings and no byte order mark.

    Raises `ParseError` if `data` exceeds `MAX_FILE_BYTES`, is not UTF-8 or contains a NUL byte.
    """
    if len(data) > MAX_FILE_BYTES:
        raise ParseError(1, f"the file is larger than {MAX_FILE_BYTES // 1024} KiB")
    try:
        text = io.StringIO(data.decode("utf-8-sig"), newline=None).read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ParseError(line, "this is not UTF-8; save it as UTF-8") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ParseError(line, "this contains a NUL byte; save it as UTF-8 text")
    return text


def read_slopkit_directory(root: Path) -> dict[str, LocalFile]:
    """Return the files under `root/.slopkit/`, keyed by their path from `root`.

    A file is truncated to one byte over `MAX_FILE_BYTES`, so that `decode_text` still rejects an oversized one.
    """
    directory = root / SLOPKIT_DIRECTORY
    if directory.is_symlink():
        return {SLOPKIT_DIRECTORY: LocalFile(_SYMLINK_MODE, b"")}
    files: dict[str, LocalFile] = {}
    try:
        for path, entry in _walk_slopkit_directory(directory) if directory.exists() else ():
            if len(files) == MAX_FILE_COUNT:
                message = f"there are more than {MAX_FILE_COUNT:,} files"
                raise InvalidFilesError([Diagnostic(SLOPKIT_DIRECTORY, 1, message)])
            if entry.is_file(follow_symlinks=False):
                with open(entry.path, "rb") as stream:
                    files[path] = LocalFile(_REGULAR_FILE_MODE, stream.read(MAX_FILE_BYTES + 1))
            else:
                files[path] = LocalFile(f"{entry.stat(follow_symlinks=False).st_mode:o}", b"")
    except OSError as error:
        raise KitError(f"cannot read {error.filename}: {error.strerror}") from None
    return files


def _walk_slopkit_directory(directory: Path) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Yield the repository path and the entry of everything under `directory` that is not itself a directory."""
    pending_directories = [(SLOPKIT_DIRECTORY, str(directory))]
    while pending_directories:
        repository_path, filesystem_path = pending_directories.pop()
        with os.scandir(filesystem_path) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    pending_directories.append((f"{repository_path}/{entry.name}", entry.path))
                else:
                    yield f"{repository_path}/{entry.name}", entry
