import socket
import threading

import pytest

from afterwork.worker.executors.channel import Channel


@pytest.fixture
def ends():
    one, other = socket.socketpair()
    with one, other:
        yield Channel(one), Channel(other, patience=0.01)


def test_messages_arrive_whole_and_in_order_whatever_their_size(ends):
    sender, receiver = ends
    messages, arrived = [b"a", b"", b"b" * 3_000_000, b"c" * 65_528, b"d"], []
    sending = threading.Thread(target=lambda: [sender.send(message) for message in messages])
    sending.start()
    while len(arrived) < len(messages):
        arrived += [message for message in [receiver.receive()] if message is not None]
    sending.join()
    assert arrived == messages


def test_half_a_message_does_not_hold_up_the_reader(ends):
    sender, receiver = ends
    sender.socket.sendall((4).to_bytes(8) + b"ha")
    assert receiver.receive() is None
    sender.socket.sendall(b"lf")
    sender.socket.close()
    assert receiver.receive() == b"half"
    with pytest.raises(EOFError):
        receiver.receive()
