"""Memory that one worker writes and another of its pod reads: a GPU's, or on a CPU a file without a name."""

import mmap
import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from layerline.record import Record
from layerline_shard.backends.device_copies import make_current
from layerline_shard.backends.interface import Rows


class BufferHandle(Record):
    """What another process needs to open a buffer. On a CPU it comes with a file descriptor."""

    size: int
    cuda_handle: str = ""  # in hexadecimal, for the allocation that holds the buffer
    cuda_offset: int = 0
    cuda_counter: str = ""  # the name of torch's count of readers, which no longer exists


def can_share(writer: torch.device, reader: torch.device) -> bool:
    """Tells whether the reader's device can address the writer's memory."""
    if writer.type == reader.type == "cuda":
        own, other = reader.index or 0, writer.index or 0
        return own == other or bool(torch.cuda.can_device_access_peer(own, other))
    return writer.type == reader.type == "cpu"


class WritableBuffer:
    """A buffer on this process's device. CUDA forbids freeing it under a reader, so keep it until the end."""

    def __init__(self, device: torch.device, size: int) -> None:
        self.descriptors: list[int] = []
        if device.type == "cuda":
            self._bytes = _allocate_for_sharing(device, size)
            _, handle, _, offset, counter, *_ = self._bytes.untyped_storage()._share_cuda_()
            # Torch counts the readers in a file, which a killed process would leave behind.
            Path("/dev/shm", counter.decode().lstrip("/")).unlink(missing_ok=True)
            self.handle = BufferHandle(
                size=size, cuda_handle=handle.hex(), cuda_offset=offset, cuda_counter=counter.decode()
            )
        else:
            self.descriptors.append(descriptor := os.memfd_create("layerline-activations"))
            os.ftruncate(descriptor, size)  # A page takes memory only once it is written.
            self._bytes = torch.frombuffer(mmap.mmap(descriptor, size), dtype=torch.uint8)
            self.handle = BufferHandle(size=size)

    def write(self, offset: int, rows: Rows) -> None:
        """Copies `rows` into the buffer. A GPU only queues that, on the current stream."""
        source = torch.as_tensor(rows).view(torch.uint8)
        self._bytes[offset : offset + source.numel()].view(source.shape).copy_(source)


class ReadableBuffer:
    """Another process's buffer, which stays valid for as long as this object lives, even if that one dies."""

    def __init__(self, device: torch.device, handle: BufferHandle, descriptors: Sequence[int]) -> None:
        self._device, self._stream = device, None
        if device.type == "cuda":
            make_current(device)
            # Opening it for our own device maps it as a peer's, with no context on the writer's device.
            storage = torch.UntypedStorage._new_shared_cuda(
                device.index or 0,
                bytes.fromhex(handle.cuda_handle),
                handle.size,
                handle.cuda_offset,
                handle.cuda_counter.encode(),
                0,
                b"",
                False,  # Waiting for an event of a process that has died might never end.
            )
            self._bytes = torch.empty(0, dtype=torch.uint8, device=device).set_(storage)
            self._stream = _reading_stream(device)
        else:
            self._mapping = mmap.mmap(descriptors[0], handle.size, prot=mmap.PROT_READ)

    def read(self, offset: int, size: int) -> bytes | Tensor:
        """Returns a complete copy of some bytes, which on a GPU is a tensor for the current stream.

        The copy has a stream of its own, so it neither waits for the step that is running nor delays it.
        """
        if self._stream is None:
            return self._mapping[offset : offset + size]
        make_current(self._device)
        with torch.cuda.stream(self._stream):
            copy = self._bytes[offset : offset + size].clone()
        self._stream.synchronize()
        copy.record_stream(torch.cuda.current_stream(self._device))
        return copy


@cache
def _reading_stream(device: torch.device) -> torch.cuda.Stream:
    """Returns one stream for all links, since torch caches freed memory for each stream apart."""
    return torch.cuda.Stream(device)


def _allocate_for_sharing(device: torch.device, size: int) -> Tensor:
    """Allocates outside torch's expandable segments, to share which a container needs the right to trace.

    A new stream has no cached memory of that kind to offer.
    """
    make_current(device)
    settings = torch._C._accelerator_getAllocatorSettings()
    torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
    try:
        with torch.cuda.stream(torch.cuda.Stream(device)):
            return torch.empty(size, dtype=torch.uint8, device=device)
    finally:
        torch._C._accelerator_setAllocatorSettings(settings)
