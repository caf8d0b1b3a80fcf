"""Locks between processes, on file systems that have them."""

import errno
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextmanager
def file_lock(path: Path, wait: bool = True, warn: bool = True) -> Iterator[bool]:
    """Hold the lock ``path``, and give whether to go ahead: ``False`` if another holds it and ``wait`` is off.

    The system releases the lock if its holder dies. Some network file systems have no locks; there everyone goes
    ahead, with a warning if ``warn``. A marker file would not do, as it outlives a job that is killed.
    """
    with ExitStack() as stack:
        free = True
        try:
            stack.enter_context(FileLock(path, -1 if wait else 0, thread_local=False, fallback_to_soft=False))
        except Timeout:
            free = False
        except (OSError, NotImplementedError) as error:
            if isinstance(error, OSError) and error.errno not in _NO_LOCKS:
                raise
            if warn:
                message = f"The file system has no locks, so make sure that no other job uses {path.parent}."
                warnings.warn(message, stacklevel=1)
        yield free
