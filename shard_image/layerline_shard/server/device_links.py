"""Passes activations between the workers of one pod from device to device, while the step goes by gRPC.

The sender offers its buffer through the receiver's mailbox, together with a socket for the link. Over that
socket it announces where each step's rows are, and the receiver says when it has copied them out. The step
has only a name for them, so nothing that comes from the network says what to open or where to read.
"""

import logging
import os
import secrets
import select
import socket
import struct
import threading
from array import array
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from layerline.planner.memory_model import DEVICE_LINK_BYTES
from layerline.record import Record
from layerline_shard.backends.device_copies import to_device, to_host, wait_for
from layerline_shard.backends.interface import Rows
from layerline_shard.device.gpu_faults import end_if_device_failed
from layerline_shard.distributed.pod_mailboxes import PodMailboxes
from layerline_shard.distributed.shared_buffer import BufferHandle, ReadableBuffer, WritableBuffer, can_share

log = logging.getLogger(__name__)
WORKER_KEY = "layerline-worker"  # in the metadata with which a shard accepts a stream of steps
_HANDSHAKE_SECONDS = 2.0
_ALIGNMENT_BYTES = 256
# So few messages always fit a socket's buffer, and neither side ever has to wait for the other.
_MAX_UNREAD_STEPS = 64
_MAX_OFFER_BYTES = 4096
_PATTERN_BYTES = 512
_NAME_BYTES = 16  # A name is random, so only who has seen a step can name its rows.
_ANNOUNCEMENT = struct.Struct(f"{_NAME_BYTES}sQQ")  # a name, an offset and a size


class _Offer(Record):
    """Asks a worker to open a buffer, if it finds `pattern` there under `name`. Both are in hexadecimal."""

    buffer: BufferHandle
    name: str
    pattern: str


@dataclass(eq=False)
class _Sending:
    """A link's socket, and the parts of the buffer that its receiver may still read, by their names."""

    socket: socket.socket
    unread: dict[bytes, range] = field(default_factory=dict)


class _Sender:
    """Shares out this worker's buffer between its links, which are two while revisions run side by side."""

    def __init__(self, device: torch.device, size: int) -> None:
        self.buffer, self._size = WritableBuffer(device, size), size
        self._lock = threading.Lock()
        self._links: list[_Sending] = []

    def open(self, own_end: socket.socket) -> "DeviceLink":
        with self._lock:
            self._links.append(link := _Sending(own_end))
        return DeviceLink(self, link)

    def put(self, link: _Sending, rows: Rows) -> bytes | None:
        with self._lock:
            self._links = [each for each in self._links if _collect_receipts(each)]
            offset = self._find_room(rows.nbytes)
            if offset is None or link not in self._links or len(link.unread) >= _MAX_UNREAD_STEPS:
                return None
            name = secrets.token_bytes(_NAME_BYTES)
            try:
                link.socket.send(_ANNOUNCEMENT.pack(name, offset, rows.nbytes), socket.MSG_DONTWAIT)
            except OSError:
                return None
            link.unread[name] = range(offset, offset + rows.nbytes)
        self.buffer.write(offset, rows)
        return name

    def close(self, link: _Sending) -> None:
        """Asks the receiver to end the link. Its rows stay reserved until it has, since it may be reading."""
        with self._lock, suppress(OSError):
            link.socket.shutdown(socket.SHUT_WR)

    def _find_room(self, size: int) -> int | None:
        """Returns the lowest offset with room, which keeps a CPU from touching more pages than it needs."""
        offset = 0
        for taken in sorted((r for link in self._links for r in link.unread.values()), key=lambda r: r.start):
            if offset + size <= taken.start:
                break
            offset = taken.stop + -taken.stop % _ALIGNMENT_BYTES
        return offset if offset + size <= self._size else None


def _collect_receipts(link: _Sending) -> bool:
    """Frees the rows that the receiver has read. Returns False once it has closed the link or died."""
    try:
        while name := link.socket.recv(_NAME_BYTES, socket.MSG_DONTWAIT):
            link.unread.pop(name, None)
    except BlockingIOError:
        return True
    except ConnectionError:
        pass
    link.socket.close()
    return False


@dataclass(frozen=True)
class DeviceLink:
    """The sending end of a link to the next stage."""

    _sender: _Sender
    _link: _Sending

    def put(self, rows: Rows) -> bytes | None:
        """Copies rows to the buffer and returns their name, or returns None if they must go with the step.

        On a GPU the copy is only queued, and the name must not be sent before it has run.
        """
        return self._sender.put(self._link, rows)

    def close(self) -> None:
        self._sender.close(self._link)


class _Receiver:
    """The receiving end of a link."""

    def __init__(self, link: socket.socket, buffer: ReadableBuffer) -> None:
        self._socket, self._buffer = link, buffer
        self._announced: dict[bytes, tuple[int, int]] = {}

    def take(self, name: bytes) -> bytes | Tensor | None:
        with suppress(OSError):
            while message := self._socket.recv(_ANNOUNCEMENT.size, socket.MSG_DONTWAIT):
                announced, offset, size = _ANNOUNCEMENT.unpack(message)
                self._announced[announced] = offset, size
        if name not in self._announced:
            return None
        rows = self._buffer.read(*self._announced.pop(name))
        with suppress(OSError):  # The sender has died, but it had written the rows before it sent their name.
            self._socket.send(name, socket.MSG_DONTWAIT)
        return rows


class DeviceLinks:
    """This worker's links with the others of its pod. `address` is what it tells whoever sends it steps."""

    def __init__(self, mailboxes: PodMailboxes, buffer_bytes: int = DEVICE_LINK_BYTES) -> None:
        self._mailboxes, self._buffer_bytes = mailboxes, buffer_bytes
        self._workers = {f"{mailboxes.pod}/{worker}": worker for worker in range(len(mailboxes.devices))}
        self.address = list(self._workers)[mailboxes.worker]
        self._device = torch.device(mailboxes.devices[mailboxes.worker])
        self._sender: _Sender | None = None
        self._receiving = threading.Lock()  # A link is not closed while its rows are being read.
        self._receivers: list[_Receiver] = []
        threading.Thread(target=self._accept_offers, daemon=True).start()

    def connect(self, address: str) -> DeviceLink | None:
        """Returns a link to the worker with that address, or None if activations must go with the steps.

        Only one call may run at a time.
        """
        if (worker := self._workers.get(address)) is None:
            return None
        target = self._mailboxes.devices[worker]
        try:
            if not can_share(self._device, torch.device(target)):
                raise ConnectionError("one device cannot address the other's memory")
            link = self._offer(self._mailboxes.outboxes[worker])
        except Exception as error:  # Sharing needs calls that some systems and versions of torch lack.
            log.info("activations go to the worker for %s through gRPC: %s", target, error)
            return None
        log.info("activations go to the worker for %s from device to device", target)
        return link

    def take(self, name: bytes) -> bytes | Tensor | None:
        """Copies out the rows of that name, and lets their sender reuse the place.

        It returns None if no worker has announced them, they have been taken, or their link has ended.
        """
        try:
            with self._receiving:
                found = (receiver.take(name) for receiver in self._receivers)
                return next((rows for rows in found if rows is not None), None)
        except RuntimeError as error:
            end_if_device_failed(error, self._device)
            raise

    def _offer(self, outbox: int) -> DeviceLink:
        """Has the receiver read a pattern, since some machines report access between GPUs that is broken."""
        sender = self._sender = self._sender or _Sender(self._device, self._buffer_bytes)
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        link, pattern = sender.open(ours), bytearray(secrets.token_bytes(_PATTERN_BYTES))
        reply, replying = socket.socketpair(type=socket.SOCK_SEQPACKET)
        try:
            with theirs, replying, socket.socket(fileno=os.dup(outbox)) as mailbox:
                if not (name := link.put(to_device(np.frombuffer(pattern, np.uint8), self._device))):
                    raise ConnectionError("the buffer is full")
                wait_for(self._device)
                offer = _Offer(buffer=sender.buffer.handle, name=name.hex(), pattern=pattern.hex())
                descriptors = array("i", [theirs.fileno(), replying.fileno(), *sender.buffer.descriptors])
                rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, descriptors)]
                mailbox.sendmsg([offer.model_dump_json().encode()], rights, socket.MSG_DONTWAIT)
            reply.settimeout(_HANDSHAKE_SECONDS)
            if not reply.recv(1):
                raise ConnectionError("the worker could not read the buffer")
        except BaseException:
            link.close()
            raise
        finally:
            reply.close()
        return link

    def _accept_offers(self) -> None:
        with socket.socket(fileno=os.dup(self._mailboxes.inbox)) as inbox:
            while True:
                message, descriptors, _, _ = socket.recv_fds(inbox, _MAX_OFFER_BYTES, 3)
                threading.Thread(target=self._receive, args=(message, descriptors), daemon=True).start()

    def _receive(self, message: bytes, descriptors: list[int]) -> None:
        """Keeps an offered buffer open until its sender ends the link or dies."""
        with socket.socket(fileno=descriptors[0]) as link:
            try:
                with socket.socket(fileno=descriptors[1]) as reply:
                    receiver = self._open(_Offer.model_validate_json(message), link, descriptors[2:])
                    with self._receiving:
                        self._receivers.append(receiver)
                    with suppress(OSError):  # The sender has given up, and so has ended the link too.
                        reply.send(b"!")
            except Exception as error:
                log.warning("another worker's buffer for activations cannot be read: %s", error)
                return
            ending = select.poll()
            ending.register(link, select.POLLRDHUP)
            ending.poll()
            with self._receiving:
                self._receivers.remove(receiver)

    def _open(self, offer: _Offer, link: socket.socket, descriptors: list[int]) -> _Receiver:
        try:
            receiver = _Receiver(link, ReadableBuffer(self._device, offer.buffer, descriptors))
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        found = receiver.take(bytes.fromhex(offer.name))
        if (to_host(found).tobytes() if isinstance(found, Tensor) else found) != bytes.fromhex(offer.pattern):
            raise ConnectionError("it does not show what was written to it")
        return receiver
