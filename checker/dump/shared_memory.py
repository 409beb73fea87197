"""Memory through which a live check hands tensors to its workers. Imports no framework.

It is a file without a name, so it needs no room in /dev/shm, and it ends with the process however that ends.
"""

import mmap
import os
import tempfile
import weakref
from dataclasses import dataclass

LEAST_MAPPED = 2**20  # bytes; fewer are quicker to read than to map


@dataclass(frozen=True)
class Region:
    """Where the contiguous elements of a tensor lie."""

    path: str
    offset: int
    nbytes: int
    dtype: str  # as stored, which may be wider than the tensor's

    def read(self) -> bytearray | mmap.mmap:
        """Writing to the result changes nothing for others."""
        with open(self.path, "rb") as file:
            if self.nbytes >= LEAST_MAPPED:
                return mmap.mmap(file.fileno(), self.nbytes, access=mmap.ACCESS_COPY, offset=self.offset)
            file.seek(self.offset)
            return bytearray(file.read(self.nbytes))


class Lease:
    """A region keeps its values for as long as this object lives."""

    def __init__(self, region: Region) -> None:
        self.region, self.nbytes = region, region.nbytes


class SharedMemory:
    def __init__(self) -> None:
        self._owner, self._end = os.getpid(), 0
        if hasattr(os, "memfd_create"):
            self._file = open(os.memfd_create("apicheck"), "r+b")  # noqa: SIM115
            self._path = f"/proc/{self._owner}/fd/{self._file.fileno()}"
        else:
            self._file = tempfile.NamedTemporaryFile("r+b")  # type: ignore[assignment] # noqa: SIM115
            self._path = self._file.name

    def put(self, content: memoryview, dtype: str) -> Lease:
        region = Region(self._path, self._end, content.nbytes, dtype)
        self._end += -(-region.nbytes // mmap.ALLOCATIONGRANULARITY) * mmap.ALLOCATIONGRANULARITY
        self._file.seek(region.offset)
        self._file.write(content)
        self._file.flush()
        lease = Lease(region)
        weakref.finalize(lease, self._free, region).atexit = False
        return lease

    def close(self) -> None:
        self._file.close()

    def _free(self, region: Region) -> None:
        # A forked process, such as a data loader's, has copies of the leases.
        if os.getpid() == self._owner and region.nbytes and not self._file.closed and hasattr(mmap, "MADV_REMOVE"):
            with mmap.mmap(self._file.fileno(), region.nbytes, offset=region.offset) as pages:
                pages.madvise(mmap.MADV_REMOVE)
