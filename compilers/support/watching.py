"""Only one thread at a time may watch code run, by Python's hook or by a dispatch mode of torch's.

Both keep state for the whole process. Dispatch modes that end out of order can leave `torch.compile` switched off.
"""

import threading

ONE_WATCHER = threading.RLock()
