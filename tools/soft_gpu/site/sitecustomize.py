"""Set the soft GPU up in each Python that starts, as soon as the library that a part of it needs is imported."""

import importlib
from importlib.machinery import SourceFileLoader
from types import ModuleType

import soft_gpu
from soft_gpu import kitchen_extension

#: In the mode "numbers", what to call once a module has been imported.
_AFTER = {
    "torch": "operators.install",
    "torch.cuda.jiterator": "formulas.install",
    "triton.backends.nvidia.compiler": "ttir.stop_at_ir",
    "comfy_kitchen.backends.cuda": "kitchen.install",
}
_execute = SourceFileLoader.exec_module


def _exec_module(loader: SourceFileLoader, module: ModuleType) -> None:
    _execute(loader, module)
    if module.__name__ == "torch._inductor.runtime.triton_heuristics":
        module.CachingAutotuner.bench = lambda *_, **__: 1.0  # it would run each variant of a kernel a hundred times
    if soft_gpu.COMPUTES and module.__name__ in _AFTER:
        file, function = _AFTER[module.__name__].split(".")
        getattr(importlib.import_module(f"soft_gpu.{file}"), function)(module)


kitchen_extension.install()
SourceFileLoader.exec_module = _exec_module
