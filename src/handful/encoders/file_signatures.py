"""Detection of unchanged files without reading their whole content.

Size and mtime are not sufficient: `cp -p`, rsync and photo tools restore the mtime. The kernel sets
the ctime on every write, and no program can restore it.
"""

import hashlib
import os
import time

_SAMPLE_BYTES = 2048
# Up to this size, hashing a file is faster than looking up its signature.
_SMALL_FILE_BYTES = 16_384
# Timestamps have a finite resolution, so a more recent file could change and keep its ctime.
MIN_FILE_AGE_NS = 500_000_000
# FAT, exFAT and many network file systems have no ctime, and report another timestamp instead.
# They are recognized by a resolution of 10 ms or coarser.
_COARSE_RESOLUTION_NS = 10_000_000


def get_file_state(status: os.stat_result) -> tuple[int, ...]:
    """Return the fields of `status` that change when a file is written or replaced."""
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def compute_file_signature(descriptor: int) -> bytes | None:
    """Return a digest that changes with the file's content, or None if that is not guaranteed."""
    status = os.fstat(descriptor)
    # On Windows, `st_ctime` is the creation time.
    has_ctime = os.name == "posix" and status.st_ctime_ns % _COARSE_RESOLUTION_NS != 0
    is_old_enough = time.time_ns() - status.st_ctime_ns >= MIN_FILE_AGE_NS
    if not (has_ctime and is_old_enough and status.st_size > _SMALL_FILE_BYTES):
        return None
    signature = hashlib.sha256(repr((status.st_dev, *get_file_state(status))).encode())
    for offset in (0, status.st_size - _SAMPLE_BYTES):
        signature.update(os.pread(descriptor, _SAMPLE_BYTES, offset))
    return signature.digest()
