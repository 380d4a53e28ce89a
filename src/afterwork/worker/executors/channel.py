"""Messages over a socket. One system call sends one, and one receives it, since each call may cost a thread switch."""

import select
import socket
import struct
from contextlib import suppress

_LENGTH = struct.Struct("!Q")
_CHUNK = 1 << 16


class Channel:
    def __init__(self, connected: socket.socket, patience: float = 0) -> None:
        """With `patience`, `receive` waits no more than that many seconds."""
        self.socket = connected
        self._unread = bytearray()
        # Whatever the program's default timeout is. Python's own timeout would take a second call.
        connected.setblocking(True)
        timeval = struct.pack("ll", *divmod(int(patience * 1e6), 10**6))
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeval)

    @property
    def has_message(self) -> bool:
        return len(self._unread) >= self._end_of(0)

    def _end_of(self, start: int) -> int:
        """At least, while that message's length has not arrived."""
        has_length = len(self._unread) >= start + _LENGTH.size
        return start + _LENGTH.size + (_LENGTH.unpack_from(self._unread, start)[0] if has_length else 0)

    def send(self, message: bytes) -> None:
        self.socket.sendall(_LENGTH.pack(len(message)) + message)

    def send_taking_in(self, message: bytes) -> None:
        """For when the other end may read nothing until it has been able to send."""
        rest = memoryview(_LENGTH.pack(len(message)) + message)
        while True:
            with suppress(BlockingIOError):
                rest = rest[self.socket.send(rest, socket.MSG_DONTWAIT) :]
            if not rest:
                return
            events = select.poll()
            events.register(self.socket, select.POLLIN | select.POLLOUT)
            events.poll()
            self.take_in()

    def take_in(self) -> bool:
        """All that has arrived, without waiting. False if that is nothing."""
        had = len(self._unread)
        with suppress(BlockingIOError):
            while arrived := self.socket.recv(_CHUNK, socket.MSG_DONTWAIT):
                self._unread += arrived
        return len(self._unread) > had

    def peek(self, start: int) -> tuple[bytearray, int] | None:
        """The message at that place among those taken in, and the place of the next."""
        end = self._end_of(start)
        return (self._unread[start + _LENGTH.size : end], end) if len(self._unread) >= end else None

    def receive(self) -> bytearray | None:
        """None if its patience ran out. Raises EOFError once the other end is closed."""
        try:
            while not self.has_message:
                if not (arrived := self.socket.recv(_CHUNK)):
                    raise EOFError
                self._unread += arrived
        except BlockingIOError:
            return None
        end = self._end_of(0)
        message = self._unread[_LENGTH.size : end]
        del self._unread[:end]
        return message
