"""Which nodes cost money or leave something behind, and so must not run an extra time."""

from ..boundary.names import node_classes

#: The class of the node that takes the place of each output node.
CAPTURE = "QuickstepCapture"
#: ComfyUI's "Preview as Text". It is an output node that only shows its input, and templates pass prompts through it.
_TEXT_PREVIEW = "PreviewAny"


def effect_of(class_type: str) -> str | None:
    """Return why a node must not run an extra time, as words that follow "which", or None if it may.

    Only nodes that declare themselves paid or output nodes count, except our capture and ComfyUI's preview of text.
    """
    if is_paid(class_type):
        return "is paid for"
    is_harmless = class_type == CAPTURE or (class_type == _TEXT_PREVIEW and is_core(class_type))
    return "may save or send something" if is_output(class_type) and not is_harmless else None


def is_core(class_type: str) -> bool:
    """Say whether ComfyUI itself brings an installed node."""
    return not getattr(node_classes()[class_type], "RELATIVE_PYTHON_MODULE", "nodes").startswith("custom_nodes")


def is_output(class_type: str) -> bool:
    """Say whether an installed class of node declares itself an output node."""
    return bool(getattr(node_classes()[class_type], "OUTPUT_NODE", False))


def is_paid(class_type: str) -> bool:
    """Say whether an installed class of node declares that it calls a paid service."""
    return bool(getattr(node_classes()[class_type], "API_NODE", False))


def is_core_saver(class_type: str) -> bool:
    """Say whether a node is one of ComfyUI's own that save or preview a file."""
    return class_type.startswith(("Save", "Preview")) and is_core(class_type) and effect_of(class_type) is not None
