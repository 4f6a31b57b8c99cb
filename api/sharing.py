"""Move a model's builds between machines, in an archive or through the Hub."""

import contextlib
import hashlib
import io
import os
from dataclasses import replace
from pathlib import Path
from typing import IO

from torch import nn

from ..compilers.backends import pt2
from ..compilers.cache.store import write_whole
from ..compilers.hub import index
from ..compilers.hub.address import Address, parse_address
from ..compilers.hub.index import IndexEntry, index_name, read_index, write_index
from ..compilers.hub.publish import cached_packages, publish
from ..compilers.hub.repository import Repository
from ..compilers.hub.spaces.foreign import package_names
from ..compilers.runtime.catalogue import shared_catalogue
from ..compilers.runtime.status import STATUS
from ..compilers.settings import Settings
from ..compilers.support.digests import digest_bytes, file_hash
from ..compilers.support.errors import BuildError, UserError
from ..compilers.support.scratch import own_folder
from .capturing import Example, as_captured, build
from .entries import compile, install, runner_of
from .host import Options

File = str | os.PathLike[str] | IO[bytes]
_INDEX = index_name("")


def save(module: nn.Module, file: File, method: str = "forward") -> list[str]:
    """Write the blocks that the module has built into one `.pt2` archive. Return their model names within it.

    Raise UserError if it has run on no AOTI package.
    """
    runner = runner_of(module, method)
    packages = cached_packages(shared_catalogue().store, runner.programs() if runner else ())
    if not packages:
        raise UserError('There is nothing to save. Compile the module with backend="aoti", and call it once.')
    entries = [IndexEntry.of(manifest, file_hash(path)) for manifest, path in packages]
    models = {}
    for name, (_, path) in zip(_model_names([entry.block for entry in entries]), packages, strict=True):
        with pt2.opened(path) as archive:
            models[name] = pt2.read_model(archive)
    content = pt2.pack(models, {_INDEX: write_index(entries)})
    if isinstance(file, str | os.PathLike):
        write_whole(Path(file).expanduser(), content)
    else:
        file.write(content)
    return list(models)


def load(
    module: nn.Module, source: File, *, variant: str = "", revision: str = "", method: str = "forward"
) -> nn.Module:
    """Run the module on the blocks of an archive, a repository or a folder, and return it.

    Other blocks are built only if the module was compiled before. Raise UserError if the source can't be loaded. The
    module is changed in place. A `.pt2` archive needs no trust, though it holds native code. A repository or folder
    does.
    """
    try:
        repository = _repository(source, variant, revision)
        repository.variant(lambda: None)
        _attach(module, method, repository, _paths(module, repository))
    except BuildError as error:
        raise UserError(f"Could not load {source}: {error}.") from error
    return module


def load_or_build(module: nn.Module, repo_id: str, example: Example, *, private: bool = True) -> nn.Module:
    """Take the blocks from the repository, build those that it lacks, and publish them to it.

    The module is compiled in place, called once on `example`, and returned. A failure to publish is only noted.
    `private` is for a repository that has to be made.
    """
    method = as_captured(example).method
    repository = Repository(parse_address(repo_id))
    if runner_of(module, method) is None:
        compile(module, backend="aoti", method=method)
    paths: tuple[str, ...] = ()
    with contextlib.suppress(BuildError):  # it need not exist yet
        paths = _paths(module, repository)
    _attach(module, method, repository, paths)
    runner = runner_of(build(module, example), method)
    packages = cached_packages(shared_catalogue().store, runner.programs()) if runner else []
    if packages:
        try:
            publish(repository.address, shared_catalogue().store, packages, private=private)
        except UserError as error:  # the module is ready all the same
            STATUS.note(str(error))
    return module


def _attach(module: nn.Module, method: str, repository: Repository, paths: tuple[str, ...]) -> None:
    """Compile the method again with one more repository. If it was not compiled, it gets no backend to build with.

    `paths` choose the blocks. If there are none, the earlier choice stays.
    """
    runner = runner_of(module, method)
    options = runner.options if runner else Options(Settings(backend=None))
    settings = replace(options.settings, repositories=(*options.settings.repositories, repository))
    install(module, method, replace(options, settings=settings, paths=paths or options.paths))


def _repository(source: File, variant: str, revision: str) -> Repository:
    """Return the repository that a name, a folder or a `.pt2` file stands for.

    Raise BuildError if the file can't be read or is too large. An open file counts as a `.pt2`. An archive is unpacked
    into a temporary folder, and is trusted as it is.
    """
    if isinstance(source, str | os.PathLike):
        text = os.fspath(source).strip().strip('"')
        if "://" in text or not text.lower().endswith(".pt2"):
            address = parse_address(text if isinstance(source, str) else os.path.abspath(text), revision)
            return Repository(address, variant)
        try:
            with Path(text).expanduser().open("rb") as file:
                return _repository(file, variant, revision)
        except OSError as error:
            raise BuildError(str(error.strerror)) from error
    content = source.read(pt2.MAX_BYTES + 1)
    if len(content) > pt2.MAX_BYTES:
        raise BuildError(f"it is past the limit of {pt2.MAX_BYTES >> 30} GiB")
    # Code that names a file vouches for it, as with torch's own loader. Trust guards against workflows.
    return Repository(Address(str(_unpacked(content)), is_folder=True), variant, is_vouched_for=True)


def _unpacked(content: bytes) -> Path:
    """Lay an archive out as a repository, which lasts as long as this process.

    Return its folder. Raise BuildError if it can't be unpacked.
    """
    folder = own_folder() / digest_bytes(content)
    try:
        for name, file in _as_repository(content).items():
            if not (folder / name).exists():
                write_whole(folder / name, file)
    except OSError as error:
        raise BuildError(f"it could not be unpacked ({error.strerror})") from error
    return folder


def _as_repository(content: bytes) -> pt2.Files:
    """Return an archive's files as a repository has them: one package for each model, and an index.

    An archive without our index is another tool's, and stays one package.
    """
    with pt2.opened(io.BytesIO(content)) as archive:
        member = next((name for name in archive.namelist() if name.endswith(f"extra/{_INDEX}")), None)
        if not member:
            pt2.read_model(archive)  # only to refuse an archive that holds no usable model
            return {"package.pt2": content}
        entries = read_index(archive.open(member).read(index.MAX_BYTES + 1))
        files = {}
        for i, name in enumerate(_model_names([entry.block for entry in entries])):
            package = pt2.pack({"model": pt2.read_model(archive, name)})
            entries[i] = replace(entries[i], sha256=hashlib.sha256(package).hexdigest())
            files[entries[i].file] = package
    return files | {_INDEX: write_index(entries)}


def _model_names(blocks: list[str]) -> list[str]:
    """Return a name in the archive for each block, with its position in front.

    torch finds a model by the start of its name, so no name may begin another.
    """
    return [f"{index:03}_{block}" for index, block in enumerate(blocks)]


def _paths(module: nn.Module, repository: Repository) -> tuple[str, ...]:
    """Return the paths of the modules for which the repository has foreign packages. "" is the whole module."""
    listing = repository.listing(lambda: None)
    variant = repository.variant(lambda: None)

    def has_package(kind: str, path: str) -> bool:
        return any(name in listing for name in package_names(kind, path, variant, listing))

    if has_package("", ""):
        return ("",)
    parts = [(path, part) for path, part in module.named_modules() if not isinstance(part, nn.ModuleList)]
    return tuple(path for path, part in parts if has_package(type(part).__name__, path))
