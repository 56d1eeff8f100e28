"""torch 2.16 turns our C++ refusals into RuntimeErrors. These tests run on an earlier one, and so imitate it."""

from types import SimpleNamespace

import pytest

from cpu_ops._runtime.errors import restore_value_errors


def raising(error):
    def call():
        raise error

    return call


@pytest.mark.parametrize(
    ("message", "kind"),
    [("cpu_ops.linear: x has shape [2, 3]", ValueError), ("cpu_ops.linear is for inference", RuntimeError)],
)
def test_a_refusal_becomes_a_value_error_and_nothing_else_does(message, kind):
    call = raising(RuntimeError(message))
    packet = SimpleNamespace(_op=call, default=SimpleNamespace(_op=call))
    restore_value_errors(raising(ValueError()), [packet])
    assert packet._op is call
    restore_value_errors(call, [packet])
    for op in (packet, packet.default):
        with pytest.raises(kind, match="cpu_ops"):
            op._op()
