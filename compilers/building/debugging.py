"""With QUICKSTEP_DEBUG set to a folder, each build leaves its graph, its code and its reason there."""

import io
import zipfile
from pathlib import Path

from ..cache.manifest import Manifest
from ..cache.store import Store
from ..ir.program import Program
from ..ir.sizes import Shapes
from ..support.environment import variable


def record_build(store: Store, manifest: Manifest, program: Program, shapes: Shapes, content: bytes) -> None:
    """Write a build's graph, code and reason into the folder that QUICKSTEP_DEBUG names, if it is set.

    Call this before the manifest is stored, or the build would count as an earlier one. `content` is the package, and
    `shapes` are the sizes to name in the reason. Raise OSError if the folder can't be written.
    """
    chosen = variable("QUICKSTEP_DEBUG")
    if not chosen:
        return
    folder = Path(chosen).expanduser() / f"{manifest.block}-{manifest.backend}-{manifest.file[:8]}"
    folder.mkdir(parents=True, exist_ok=True)
    lines = [f"{number}: {dtype}{shape}" for number, (dtype, shape) in enumerate(program.inputs)]
    lines += [f"{results} = {name}{tuple(args)} {kwargs or ''}" for name, args, kwargs, results in program.steps]
    (folder / "graph.txt").write_text("\n".join([*lines, f"return {program.outputs}\n"]), encoding="utf-8")
    (folder / "reason.txt").write_text(_reason(store, manifest, shapes) + "\n", encoding="utf-8")
    if not zipfile.is_zipfile(io.BytesIO(content)):
        (folder / "code.txt").write_bytes(content)
        return
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        for name in archive.namelist():
            if name.endswith((".cpp", ".py")):
                (folder / Path(name).name).write_bytes(archive.read(name))


def _reason(store: Store, new: Manifest, shapes: Shapes) -> str:
    """Return a sentence on why no earlier build in the cache could serve."""
    known = [old for key in store.keys("packages") for old in store.documents("packages", key, Manifest.read)]
    same = [old for old in known if old.program == new.program]
    fields = ("backend", "machine", "options")
    differences = [[name for name in fields if getattr(old, name) != getattr(new, name)] for old in same]
    if [] in differences:
        return f"No earlier build of this graph accepts the sizes {[list(shape) for shape in shapes]}."
    if same:
        closest = min(differences, key=len)
        return f"Earlier builds of this graph differ in: {', '.join(closest)}."
    if any(old.block == new.block for old in known):
        return f"Earlier builds of {new.block} differ in their code, attributes, weights' shapes or arguments."
    return f"This is the first build of {new.block}."
