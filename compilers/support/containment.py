"""Keep an error of ours from reaching the program that we run in."""

from collections.abc import Callable
from typing import TypeVar

from .errors import Fallback, is_out_of_memory, summary
from .installation import installing
from .reasons import Code, Reason

T = TypeVar("T")
#: The packages in requirements.txt that a ComfyUI may lack.
_REQUIREMENTS = ("filelock", "huggingface_hub", "platformdirs")


def with_eager_fallback(
    attempt: Callable[[Callable[[], T]], T], plain: Callable[[], T], on_error: Callable[[Exception], None]
) -> T:
    """Return `attempt(plain)`. If the attempt itself fails, return or raise what `plain` alone would have.

    `plain` is the host's own code, and is not run again once the attempt has run it. `on_error` hears of each error
    that is not `plain`'s, and raises those that the host must see.
    """
    results: list[T] = []
    errors: list[BaseException] = []

    def recorded() -> T:
        """Call `plain`, and keep the result or the error of this latest call."""
        results.clear()
        errors.clear()
        try:
            results.append(plain())
        except BaseException as error:
            errors.append(error)
            raise
        return results[0]

    try:
        return attempt(recorded)
    except Exception as error:
        if errors and error is errors[0]:
            raise
        on_error(error)
        if errors:
            raise errors[0] from None
    finally:
        errors.clear()  # an error holds this frame, and the tensors of all others that it has passed
    return results[0] if results else plain()


def reason_for(error: Exception) -> Reason:
    """Return the reason for which something runs without Quickstep after this error."""
    if isinstance(error, Fallback):
        return error.reason
    if is_out_of_memory(error):
        return Reason(Code.NO_MEMORY, "there is too little memory to run it compiled")
    if isinstance(error, ModuleNotFoundError) and error.name in _REQUIREMENTS:
        remedy = f"Run {installing(error.name)}, and restart"
        return Reason(Code.MISSING_TOOLS, f"the package {error.name} is not installed. {remedy}")
    return Reason(Code.OWN_ERROR, f"Quickstep met an error of its own ({summary(error)}). Please report it")
