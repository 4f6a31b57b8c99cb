"""Proof that a request comes from the server's owner: a code that only its console shows.

Where a request comes from proves nothing. Behind a proxy on the same machine, every client looks local.
"""

import base64
import hmac
import os
import re
import secrets

from ..compilers.hub.address import Address
from ..compilers.support.installation import command

#: 60 bits, which nobody can guess over a network.
_LETTERS = 12
_secret = secrets.token_bytes()


def show_code(address: Address, is_trusted: bool, warning: str | None) -> None:
    """Print the code that allows this one change.

    It goes straight to the console's file descriptor. ComfyUI serves its log, and all that Python prints, to anyone.
    """
    change = f"trust {address.name}" if is_trusted else f"stop trusting {address.name}"
    code = "-".join(re.findall("....", _code(address, is_trusted)))
    lines = [f"Quickstep: to {change}, paste this code into the panel: {code}", warning]
    lines.append("If you did not just ask for this, someone else did. Don't give them the code.")
    os.write(2, ("\n" + "\n".join(filter(None, lines)) + "\n").encode("ascii", "backslashreplace"))


def is_right(code: object, address: Address, is_trusted: bool) -> bool:
    """Say whether this is the code that allows setting the address's trust to `is_trusted`.

    Letter case, dashes and spaces don't count, nor do words that were copied along before the code.
    """
    typed = re.sub("[^A-Z0-9]", "", str(code).upper())[-_LETTERS:]
    return hmac.compare_digest(typed, _code(address, is_trusted))


def spend(code: object, address: Address, is_trusted: bool) -> None:
    """Use up the code that allows setting the trust of the repository at `address` to `is_trusted`.

    That ends all codes so far, and the caller makes the change. Raise PermissionError, and end none, for a wrong code.
    """
    global _secret
    if not is_right(code, address, is_trusted):
        problem = "That is not the code for this change" if code else "This needs a code"
        remedy = command("trust", "OWNER/NAME")
        raise PermissionError(f"{problem}. Take the newest from ComfyUI's console, or on its machine run {remedy}.")
    _secret = secrets.token_bytes()


def _code(address: Address, is_trusted: bool) -> str:
    """Return the code for one change of trust, which holds until any code is spent."""
    message = f"{is_trusted} {address.identity}".encode(errors="backslashreplace")
    return base64.b32encode(hmac.digest(_secret, message, "sha256")).decode()[:_LETTERS]
