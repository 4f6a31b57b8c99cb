"""A node that can't do its work passes its input on, and says why."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, cast

from ..compilers.support.containment import reason_for
from ..compilers.support.errors import Fallback
from ..compilers.support.reasons import Code
from .boundary.names import Feature, require
from .boundary.net import F, contained, report
from .old_torch import is_too_old


def passes_on_failure(subject: str, feature: Feature) -> Callable[[F], F]:
    """Return a decorator that makes a node's method return its first input unchanged if it can't do its work.

    `subject` is the user's word for that input, and `feature` is what the node needs of ComfyUI. Cancel and UserError
    are raised as usual. The input comes back in a tuple of one. A node that does its work is watched, and reported if
    nothing uses it.
    """

    def decorate(method: F) -> F:
        """Wrap the node's method."""
        signature = inspect.signature(method)

        @functools.wraps(method)
        def run(*args: Any, **kwargs: Any) -> Any:
            """Call the method, or tell the user why not and return its first input."""
            inputs = signature.bind(*args, **kwargs).arguments
            _, given, *_ = inputs.values()
            node_id = inputs.get("unique_id")
            try:
                if is_too_old():
                    return (given,)
                require(Feature.BLOCKS, feature)
                from .unused import expect_use

                expect_use(node_id, subject)
                return method(*args, **kwargs)
            except Exception as error:
                report(f"The {subject}", error)
                with contained("The page"):
                    from .unused import pass_on

                    pass_on([str(node_id)], subject, reason_for(error))
            return (given,)

        return cast(F, run)

    return decorate


def refuse_unless(is_supported: bool, subject: str) -> None:
    """Raise Fallback unless the node's input is supported, so that the node passes it on.

    Packs call things of their own a MODEL or a VAE, and the page's command can't tell.
    """
    if not is_supported:
        raise Fallback(f"it is not of ComfyUI's own kind of {subject}", Code.UNSUPPORTED_NETWORK)
