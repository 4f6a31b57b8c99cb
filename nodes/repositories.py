"""The repositories that the switch's settings name."""

import functools
from collections.abc import Sequence

from ..compilers.hub import trust
from ..compilers.hub.address import Address, parse_address
from ..compilers.hub.repository import Repository
from ..compilers.runtime.status import STATUS
from ..compilers.support.errors import UserError
from ..compilers.support.privacy import without_secrets
from ..compilers.support.reasons import Code, Reason


def trusted_repositories(names: Sequence[str]) -> tuple[Repository, ...]:
    """Return those of the named repositories that are trusted now, and remark on the others.

    The others fail no job, since no workflow has asked for them.
    """
    repositories = []
    for name in names:
        try:
            address = parse_address(name)
            trust.require_trust(address)
        except UserError as error:
            text = without_secrets(f"One of the switch's repositories is passed over. {error}")
            STATUS.remark(Reason(Code.UNTRUSTED, text))
        else:
            repositories.append(_opened(address))
    return tuple(repositories)


@functools.lru_cache(maxsize=64)
def _opened(address: Address) -> Repository:
    """Return the repository at an address. It is kept from job to job, with what it has listed and fetched."""
    return Repository(address, is_vouched_for=True)
