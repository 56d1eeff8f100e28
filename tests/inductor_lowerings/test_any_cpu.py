"""What `make test-foreign` runs of the compiler. This layer is all ours, so Inductor has no C++ to cross-compile."""

import pytest
import torch
from expecttest import assert_expected_inline
from torch._inductor import config

from tests.inductor_lowerings.tools import DecoderLayer, fused, generated


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@config.patch({"freezing": True, "cpp.vec_isa_ok": False, "compile_threads": 1})
def test_a_frozen_decoder_layer(dtype):
    layer, x = DecoderLayer().to(dtype), torch.randn(3, 7, 64, dtype=dtype)
    assert_expected_inline(
        fused(layer, x),
        """\
linear + norm + bias (packed 128)
attention (4/2 heads, mask None)
linear + residual (packed 64)
linear + norm + silu + gate (packed 176)
linear + residual (packed 64)""",
    )
    torch._dynamo.reset()
    assert generated(layer, x).count("_linear_out") == 4
