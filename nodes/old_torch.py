"""On a torch that is too old the compiler can't even be imported, so the nodes pass their input on."""

from ..compilers.runtime.status import STATUS


def is_too_old() -> bool:
    from ..compilers.support.machine import unsupported

    if reason := unsupported():
        STATUS.fall_back("the whole model", reason)
    return reason is not None
