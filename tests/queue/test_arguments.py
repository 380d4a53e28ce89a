import pytest

from afterwork.model.errors import OtherSignature
from afterwork.queue.arguments import Arguments


@pytest.mark.parametrize("payload", [b'{"a":1,"b":2}', b"{}"])
def test_a_payload_for_another_version_of_the_task_is_told_apart(payload):
    arguments = Arguments("t", lambda a, /: None)
    assert arguments.bind(b'{"a":1}') == ([1], {})
    with pytest.raises(OtherSignature):
        arguments.bind(payload)
