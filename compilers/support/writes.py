"""Notice that a tensor on a CPU has been written, without reading it.

A tensor's version misses writes through `.data`, and those in inference mode. But torch can mark a storage as
copy-on-write, and takes the mark off as soon as any code asks for memory that it may write. With no other owner, that
copies nothing.
"""

import itertools
import weakref
from collections.abc import Hashable

import torch
from torch import Tensor

#: The address of a tensor's storage. Unlike `data_ptr`, asking for it doesn't count as a write.
storage_address = torch._C._data_address  # type: ignore[attr-defined]
_is_marked = torch._C._is_cow_tensor  # type: ignore[attr-defined]
_marks: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
_numbers = itertools.count()


def unmark(storage: torch.UntypedStorage) -> None:
    """Take our copy-on-write mark off a storage, if it has one.

    Some releases of torch fail on a marked one that has been resized.
    """
    if _marks.pop(storage, None) is not None:
        storage.data_ptr()


def write_stamp(tensor: Tensor) -> Hashable | None:
    """Return a value that stays the same only while nothing writes into the tensor.

    None means that torch doesn't own its memory alone, as when it lies in a mapped file or NumPy has a view of it.
    Otherwise its storage is marked as copy-on-write. The value also changes after a write elsewhere in that storage, or
    a mere call of `data_ptr`.
    """
    storage = tensor.untyped_storage()
    if not _is_marked(tensor) or storage not in _marks:
        if not storage.resizable() or storage.is_shared():
            return None
        try:
            torch._lazy_clone(tensor)
        except RuntimeError:  # it has an allocator of its own
            return None
        _marks[storage] = next(_numbers)
    return _marks[storage], tensor.storage_offset(), tensor.stride()
