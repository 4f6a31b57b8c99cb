"""What Quickstep does once all packs have loaded, and before the first job."""

import sys
from typing import Any

from ..compilers.runtime.status import STATUS
from ..compilers.support.environment import misspelt_variables
from .boundary.names import Feature, require, server
from .boundary.net import contained, wrap
from .comfy import neighbours


def register(shared_node: type) -> None:
    """Have ComfyUI's server call us as it starts. `shared_node` is our node whose id another pack may use too."""

    async def on_startup(app: Any) -> None:
        """Install the switch, and tell the user of a shared node id and of misspelt environment variables."""
        with contained("Each workflow that has none of our nodes"):
            from .everywhere import execute, warm_up

            require(Feature.SWITCH)
            if wrap("The job", sys.modules["execution"].PromptExecutor, "execute", execute) is None:
                STATUS.note_for_good(
                    "The switch does nothing, because another pack runs ComfyUI's jobs in its own way."
                )
            warm_up()
        with contained("ComfyUI's start"):
            neighbours.note_shared_id(shared_node, is_loading=False)
            for message in misspelt_variables():
                STATUS.note_for_good(message)

    if server() is not None:
        server().app.on_startup.append(on_startup)
    elif "server" in sys.modules:  # it runs, but we can't find it
        require(Feature.ROUTES)
