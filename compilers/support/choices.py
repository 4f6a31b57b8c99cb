"""The names that a user can choose among. This imports without torch."""

BACKEND_NAMES = ("auto", "aoti", "inductor", "torchscript")
#: The backend that builds nothing, and uses only repositories and the cache.
NO_BACKEND = "none"
#: The attention setting that leaves the host's own kernel in place.
AS_CHOSEN = "Default"
