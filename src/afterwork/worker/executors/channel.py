"""Messages over a socket. One system call sends one, and one receives it, since each call may cost a thread switch."""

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
        return len(self._unread) >= self._end_of_first

    @property
    def _end_of_first(self) -> int:
        """At least, while its length has not arrived."""
        has_length = len(self._unread) >= _LENGTH.size
        return _LENGTH.size + (_LENGTH.unpack_from(self._unread)[0] if has_length else 0)

    def send(self, message: bytes) -> None:
        self.socket.sendall(_LENGTH.pack(len(message)) + message)

    def take_in(self) -> None:
        """All that has arrived, without waiting."""
        with suppress(BlockingIOError):
            while arrived := self.socket.recv(_CHUNK, socket.MSG_DONTWAIT):
                self._unread += arrived

    def receive(self) -> bytearray | None:
        """None if its patience ran out. Raises EOFError once the other end is closed."""
        try:
            while not self.has_message:
                if not (arrived := self.socket.recv(_CHUNK)):
                    raise EOFError
                self._unread += arrived
        except BlockingIOError:
            return None
        end = self._end_of_first
        message = self._unread[_LENGTH.size : end]
        del self._unread[:end]
        return message
