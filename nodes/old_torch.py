"""On a torch that is too old the compiler can't even be imported, so the nodes pass their input on."""

from ..compilers.runtime.status import STATUS
from ..compilers.support.reasons import Code, Reason


def is_too_old() -> bool:
    """Say whether torch is too old for Quickstep. If it is, tell the user."""
    from ..compilers.support.machine import unsupported

    if details := unsupported():
        STATUS.fall_back("the whole model", Reason(Code.OLD_TORCH, details))
        STATUS.remark(Reason(Code.OLD_TORCH, f"Quickstep does nothing, because {details}."))
    return details is not None
