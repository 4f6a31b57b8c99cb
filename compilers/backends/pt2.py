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

#: A path of up to this length is not blanked out, since it could match other bytes by chance.
_SHORT_PATH = 8

# From the ELF format, for a 64-bit little-endian file.
_ELF_MAGIC = b"\x7fELF\x02\x01"
_E_PHOFF = 32  # where the file states the offset of its program headers
_E_PHENTSIZE = 54  # where it states their size, and then their count
_P_FLAGS = 4  # where a program header has its flags
_PT_GNU_STACK = 0x6474E551
_PF_X = 1  # the flag for "executable"

#: A model's files by name.
Files = dict[str, bytes]


@contextmanager
def opened(file: Path | IO[bytes]) -> Iterator[zipfile.ZipFile]:
    """Open an archive. Raise BuildError if it is damaged, too large or unsafe to unpack.

    An OSError, RuntimeError or one of `MALFORMED` from the caller's own block is reported as damage too.
    """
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
    """Return the content of one model's files, by base name. Raise BuildError if none is a compiled library."""
    matches = filter(None, map(_MEMBER.fullmatch, archive.namelist()))
    files = {match[2]: archive.read(match[0]) for match in matches if match[1] == model}
    if not any(name.endswith(_LIBRARIES) for name in files):  # torch's loader would compile the source
        raise BuildError("the archive holds no compiled library")
    return files


def library_of(file: Path) -> str:
    """Return the path inside the archive, from `data/` on, of a package's library. Raise BuildError if it has none."""
    with opened(file) as archive:
        return "data/aotinductor/model/" + next(name for name in read_model(archive) if name.endswith(_LIBRARIES))


def pack(models: dict[str, Files], extra: Files | None = None) -> bytes:
    """Return a `.pt2` archive of these models, by name, with the `extra` files in its folder `extra/`."""
    members = _HEADER | {f"extra/{name}": content for name, content in (extra or {}).items()}
    for model, files in models.items():
        members |= {f"data/aotinductor/{model}/{name}": content for name, content in files.items()}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def made_portable(package: bytes, private_folders: Iterable[str]) -> bytes:
    """Return a package with this machine's paths blanked out at the same lengths, and no executable stack.

    Only the `private_folders` of more than `_SHORT_PATH` characters are blanked. The compiler's command line is cut
    from the sources, and all but the files of the model "model" are dropped.
    """
    with opened(io.BytesIO(package)) as archive:
        files = read_model(archive)
    spellings: set[str] = set()
    for path in private_folders:
        spellings.update((path, path.replace("\\", "/"), path.replace("\\", "\\\\")))
    for name, content in files.items():
        if name.endswith(".cpp"):  # it ends with the compiler's command line
            content = content.partition(b"// Compile cmd")[0]
        for folder in sorted((form.encode() for form in spellings if len(form) > _SHORT_PATH), key=len, reverse=True):
            content = content.replace(folder, b"/".ljust(len(folder), b"_"))
        files[name] = _without_executable_stack(content) if name.endswith(".so") else content
    return pack({"model": files})


def without_sources(file: Path) -> bytes:
    """Return a package with its C++ source emptied. torch's loader needs only the files' names.

    All but the files of the model "model" are dropped. `file` itself is not changed.
    """
    with opened(file) as archive:
        files = read_model(archive)
    return pack({"model": {name: b"" if name.endswith(".cpp") else content for name, content in files.items()}})


def _without_executable_stack(library: bytes) -> bytes:
    """Return an ELF library with its request for an executable stack cleared. Other files stay as they are.

    Some releases of torch ask for one by mistake, and glibc 2.41 then refuses the library. Only 64-bit little-endian
    libraries are edited.
    """
    if not library.startswith(_ELF_MAGIC):
        return library
    edited = bytearray(library)
    (start,) = struct.unpack_from("<Q", library, _E_PHOFF)
    size, count = struct.unpack_from("<HH", library, _E_PHENTSIZE)
    for offset in range(start, start + size * count, size):
        (segment_type,) = struct.unpack_from("<I", library, offset)
        if segment_type == _PT_GNU_STACK:
            edited[offset + _P_FLAGS] &= ~_PF_X
    return bytes(edited)
