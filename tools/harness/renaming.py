"""Find the names of ComfyUI's that `nodes/` uses, and make a ComfyUI in which one of them has changed."""

import ast
import collections
import functools
import os
import re
import shutil
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from aiohttp import web

from .host import PROJECT, comfyui_path

#: The files in which ComfyUI defines what a pack can use.
_DEFINING = ("comfy/*.py", "comfy/ldm/modules/**/*.py", "comfy_api/torch_helpers/*.py", "execution.py", "server.py")
_MODELS = "comfy/ldm/**/*.py"
#: A name that these have too can't be changed by replacing text.
_LIBRARIES = (torch, torch.Tensor, torch.nn, torch.nn.Linear(1, 1), torch.nn.functional, torch.cuda, torch.device)
_LIBRARIES += (dict, list, set, str, type, Path, os, re, functools, threading.Thread, collections, web, web.Request)


def names_used(files: Iterable[Path] | None = None) -> list[str]:
    """List the names in our source that ComfyUI defines, as a function, class, variable, attribute, keyword or key."""
    trees = _parsed(PROJECT.glob("nodes/**/*.py") if files is None else files)
    used = {word for tree in trees for word in _mentioned(tree)}
    core = _parsed(file for pattern in _DEFINING for file in comfyui_path().glob(pattern))
    defined = {word for tree in core for word in _defined(tree)}
    defined |= {
        word
        for tree in _parsed(comfyui_path().glob(_MODELS))
        for word in _defined(tree)
        if not word.islower() or "_" in word
    }
    # With another NODE_CLASS_MAPPINGS or INPUT_TYPES, ComfyUI would load no pack at all.
    declaring = {word for tree in _parsed(PROJECT.glob("nodes/*.py")) for word in _defined(tree) if word.isupper()}
    shared = {name for library in _LIBRARIES for name in dir(library)}
    return sorted(name for name in (used & defined) - declaring - shared if len(name) > 1 and name[:2] != "__")


def renamed_copy(source: Path, target: Path, name: str) -> Path:
    """Copy a folder, with a name replaced throughout its Python. The other files are links, so this is quick."""
    is_link_type = name.isalpha() and name.isupper()  # as a text, "VAE" is part of every saved workflow
    pattern = re.compile((rf'(?<!")\b{name}\b' if is_link_type else rf"\b{name}\b").encode())

    link = os.link if source.stat().st_dev == target.parent.stat().st_dev else shutil.copy2

    def copy(old: str, new: str) -> None:
        content = Path(old).read_bytes() if old.endswith(".py") else b""
        if name.encode() in content and pattern.search(content):
            Path(new).write_bytes(pattern.sub(f"{name}_renamed".encode(), content))
        else:
            link(old, new)

    left_out = shutil.ignore_patterns(
        ".git", "*.db", "nodes_*.py", "comfy_api_nodes"
    )  # the extra nodes are slow to load
    return Path(shutil.copytree(source, target, copy_function=copy, ignore=left_out))


def _parsed(files: Iterable[Path]) -> list[ast.AST]:
    return [ast.parse(file.read_bytes()) for file in files]


def _mentioned(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.ImportFrom):
            yield from (
                alias.name for alias in node.names if (node.module or "").startswith("comfy") and not node.level
            )
        elif isinstance(node, ast.keyword) and node.arg:
            yield node.arg
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            words = node.value.split()
            if len(words) == 1 or sum("_" in word for word in words) > len(words) / 4:  # a name, or a list of them
                yield from filter(str.isidentifier, (word.partition("(")[0] for word in words))


def _defined(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        if isinstance(node, ast.Module | ast.ClassDef):
            targets = [target for line in node.body if isinstance(line, ast.Assign) for target in line.targets]
            yield from (target.id for target in targets if isinstance(target, ast.Name))
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.attr
        elif isinstance(node, ast.arg) and ("_" in node.arg or len(node.arg) > 9):  # short ones are everyday words
            yield node.arg
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and "_" in node.value:
            yield node.value
