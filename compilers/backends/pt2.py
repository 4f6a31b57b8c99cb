"""`.pt2` archives, read and written without running any of their code."""

import io
import re
import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from ..support.errors import MALFORMED, BuildError, summary

#: The most that one package may hold, packed or unpacked.
MAX_BYTES = 2 * 2**30
_MAX_MEMBERS = 10_000
_MEMBER = re.compile(r"(?:[^/]+/)?data/aotinductor/([^/]+)/([^/]+)")
_LIBRARIES = (".so", ".pyd", ".dll")
_HEADER = {"archive_format": b"pt2", "archive_version": b"0", ".data/version": b"6\n", "byteorder": b"little"}

#: A model's files by name.
Files = dict[str, bytes]


@contextmanager
def opened(file: Path | IO[bytes]) -> Iterator[zipfile.ZipFile]:
    """Open an archive that is safe to unpack."""
    try:
        with zipfile.ZipFile(file) as archive:
            members = archive.infolist()
            if len(members) > _MAX_MEMBERS or sum(member.file_size for member in members) > MAX_BYTES:
                limit = f"{MAX_BYTES >> 30} GiB or {_MAX_MEMBERS} files"
                raise BuildError(f"the archive unpacks to more than the limit of {limit}")
            if any(not 0 <= m.header_offset <= archive.start_dir - m.compress_size for m in members):
                raise zipfile.BadZipFile("a member reaches past the end")  # zipfile would first allocate that much
            if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
                raise BuildError("the archive is compressed in a way that torch doesn't read")
            for name in archive.namelist():
                if name.startswith("/") or "\\" in name or ":" in name or ".." in name.split("/"):
                    raise BuildError(f"the archive has a path that leaves its folder ({name[:80]!r})")
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, struct.error, *MALFORMED) as error:
        raise BuildError(f"the file is not a whole .pt2 archive ({summary(error)})") from error


def read_model(archive: zipfile.ZipFile, model: str = "model") -> Files:
    matches = filter(None, map(_MEMBER.fullmatch, archive.namelist()))
    files = {match[2]: archive.read(match[0]) for match in matches if match[1] == model}
    if not any(name.endswith(_LIBRARIES) for name in files):  # torch's loader would compile the source
        raise BuildError("the archive holds no compiled library")
    return files


def library_of(file: Path) -> str:
    """Return the path, from `data/` on, of a package's library."""
    with opened(file) as archive:
        return "data/aotinductor/model/" + next(name for name in read_model(archive) if name.endswith(_LIBRARIES))


def pack(models: dict[str, Files], extra: Files | None = None) -> bytes:
    members = _HEADER | {f"extra/{name}": content for name, content in (extra or {}).items()}
    for model, files in models.items():
        members |= {f"data/aotinductor/{model}/{name}": content for name, content in files.items()}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def made_portable(package: bytes, private_folders: Iterable[str]) -> bytes:
    """Blank out this machine's paths, keeping their lengths, and unmark an executable stack."""
    with opened(io.BytesIO(package)) as archive:
        files = read_model(archive)
    spellings = {form for f in private_folders for form in (f, f.replace("\\", "/"), f.replace("\\", "\\\\"))}
    for name, content in files.items():
        if name.endswith(".cpp"):  # it ends with the compiler's command line
            content = content.partition(b"// Compile cmd")[0]
        for folder in sorted((form.encode() for form in spellings if len(form) > 8), key=len, reverse=True):
            content = content.replace(folder, b"/".ljust(len(folder), b"_"))
        files[name] = _without_executable_stack(content) if name.endswith(".so") else content
    return pack({"model": files})


def without_sources(file: Path) -> bytes:
    """Return a package with its C++ source emptied. torch's loader needs only the files' names."""
    with opened(file) as archive:
        files = read_model(archive)
    return pack({"model": {name: b"" if name.endswith(".cpp") else content for name, content in files.items()}})


def _without_executable_stack(library: bytes) -> bytes:
    """Some releases of torch ask for one by mistake, and glibc 2.41 then refuses the library."""
    if not library.startswith(b"\x7fELF\x02\x01"):
        return library
    edited = bytearray(library)
    (table,), (size, count) = struct.unpack_from("<Q", library, 32), struct.unpack_from("<HH", library, 54)
    for offset in range(table, table + size * count, size):
        if struct.unpack_from("<I", library, offset) == (0x6474E551,):  # PT_GNU_STACK
            edited[offset + 4] &= ~1
    return bytes(edited)
