"""An artist's words for each reason: what happened, and what to do. {details} stands for the reason's own details."""

from ..compilers.support.reasons import Code, Reason

_NOTHING = "Nothing needs doing."
_REPORT = "Please report it with Copy diagnostics in the panel."
WORDS = {
    Code.PREPARING: ("This job did not wait while the model was being prepared.", "Later jobs run compiled."),
    Code.SLOWER: ("Some parts are faster as they were, so they stay so.", _NOTHING),
    Code.NEEDS_PYTHON: (
        "Another node, or the model itself, has code that can't be compiled. The rest is compiled around it.",
        _NOTHING,
    ),
    Code.KEEPS_CHANGING: (
        "A node changes a value inside the model at every step, and each value would need compiling.",
        "Give that node a fixed strength, or leave it as it is.",
    ),
    Code.UNSUPPORTED_CALL: ("Some parts run as before, because {details}.", _NOTHING),
    Code.NO_MEMORY: (
        "There was too little memory to run some parts compiled.",
        "Close other programs, or use a smaller size.",
    ),
    Code.DISK_FULL: ("The disk is too full to compile.", "Free a few GB, and queue again."),
    Code.MISSING_TOOLS: ("The chosen compiler can't run here: {details}.", "Your picture is right."),
    Code.BUILD_DIED: (
        "The compiler stopped before it had finished, perhaps for lack of memory.",
        "Close other programs, and queue again.",
    ),
    Code.BUILD_FAILED: (
        "The compiler failed on some parts, so they run as before.",
        "Try another backend on the node, and report it with Copy diagnostics in the panel.",
    ),
    Code.NOT_LOADED: (
        "Some parts were not loaded. {details}.",
        'Correct that, or add "Apply Stable Fast UNet" to compile them.',
    ),
    Code.TRACE_FAILED: ("Quickstep could not read some parts, so they run as before.", _REPORT),
    Code.DIFFERS: (
        "Some parts gave another result when compiled, so they run as before.",
        f"Your picture is right. {_REPORT}",
    ),
    Code.DIFFERED_LATE: (
        "A part gave another result when compiled, and this was found only in mid-run. It now runs as before.",
        "Make the picture of that run again, and please report it with Copy diagnostics in the panel.",
    ),
    Code.OWN_ERROR: (
        "Quickstep met an error of its own, so some or all of the job ran as it does without it.",
        _REPORT,
    ),
    Code.UNUSED: (
        "Nothing went through this node, or another pack runs the model in its own way.",
        "Check that the node's output leads to the sampler.",
    ),
    Code.UNSUPPORTED_NETWORK: ("It runs as before, because {details}.", _NOTHING),
    Code.NOTHING_TO_GAIN: ("It stays as it is, because {details}.", _NOTHING),
    Code.OTHER_COMPILER: ("Quickstep gives way, because {details}.", "Remove that node to use Quickstep."),
    Code.HOST_CHANGED: ("It runs as before, because {details}.", "Your picture is right."),
    Code.OLD_TORCH: ("It runs as before, because {details}.", "Your picture is right."),
}
#: These come before any other reason, however few blocks they hold for.
URGENT = (Code.DIFFERED_LATE, Code.DIFFERS, Code.OWN_ERROR, Code.TRACE_FAILED, Code.BUILD_FAILED)


def in_words(reason: Reason) -> str:
    """Return the sentences that tell an artist what happened for this reason, and what to do.

    Raise KeyError for a remark's code, which has no words.
    """
    return " ".join(WORDS[reason.code]).replace("{details}", reason.details)
