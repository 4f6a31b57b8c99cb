"""The `quickstep` command for a copy that pip did not install: `python custom_nodes/<folder> doctor`."""

import importlib
import importlib.util
import sys
from pathlib import Path

if __name__ == "__main__":
    folder = Path(__file__).resolve().parent
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != folder]
    spec = importlib.util.spec_from_file_location("quickstep", folder / "__init__.py")
    assert spec is not None and spec.loader is not None
    sys.modules["quickstep"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["quickstep"])
    sys.exit(importlib.import_module("quickstep.cli").main())
