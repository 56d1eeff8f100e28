import json
import os

import pytest
import torch

import cpu_ops
from cpu_ops import _providers
from cpu_ops._cli import check, main
from cpu_ops._cli.checks import NATIVE_CHECKS, PROVIDER_CHECKS
from cpu_ops._runtime.library import PATH, ops

# These ops describe or configure the machine, or arrange other ops' work. They compute nothing for a model.
NOT_KERNELS = {
    *("_active_isa", "_available_isas", "_select_isa", "_cache_sizes", "_tuning_name", "_compression_pays", "_release"),
    *("_bind_threads", "_peak_multiply_add", "_peak_read", "_set_checks_only", "_rounds_softmax_weights"),
    *("_spread_over_nodes", "_set_numa_nodes", "_set_threads_per_l3", "_numa_nodes", "_trust_openmp", "_checksum"),
    *("_step_new", "_step_delete", "_step_begin_op", "_step_end_op", "_step_add_kernel", "_replay"),
}


def only(monkeypatch, *names):
    monkeypatch.setattr(check, "NATIVE_CHECKS", {name: NATIVE_CHECKS[name] for name in names})


def spoil(monkeypatch, name, fault):
    """Replaces an op by one that calls `fault(result, arguments by name)`, which may change those in place."""
    op = getattr(ops, name).default
    right = op._op

    def wrong(*args, **kwargs):
        result = right(*args, **kwargs)
        fault(result, dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs)
        return result

    monkeypatch.setattr(op, "_op", wrong)


def test_check_covers_every_isa(capsys):
    assert main(["check", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["passed"]
    assert {check["isa"] for check in report["checks"]} == set(cpu_ops.available_isas())
    assert {check["op"] for check in report["checks"]} == set(NATIVE_CHECKS)


def test_check_calls_every_native_op():
    schemas = (name.split(".")[0] for name in torch._C._dispatch_get_all_op_names() if name.startswith("cpu_ops::"))
    library = PATH.read_bytes()  # The ops that are defined in Python are not named in it.
    native = {name for schema in schemas if (name := schema.removeprefix("cpu_ops::")).encode() + b"\0" in library}
    with torch.profiler.profile() as profile:
        for each in NATIVE_CHECKS.values():
            max(each.errors(each.dtypes[0]))
    called = {event.name.removeprefix("cpu_ops::") for event in profile.events()}
    assert {"_linear", "_moe", "_post_update"} <= native
    assert native - NOT_KERNELS - called == {"_zentorch_linear"}  # That is for the checks of its provider.


def test_check_notices_a_wrong_kernel(capsys, monkeypatch):
    only(monkeypatch, "attention", "embedding")
    right = cpu_ops.attention
    monkeypatch.setattr(cpu_ops, "attention", lambda *args, **kwargs: right(*args, **kwargs) * 1.02)
    assert main(["check"]) == 1
    assert capsys.readouterr().out.count("FAILED") == 3 * len(cpu_ops.available_isas())


def off_by_2_percent(when=lambda call: True):
    return lambda out, call: when(call) and out[..., -1].mul_(1.02)


def change_a_byte_if_compressed(data, call):
    if data.nbytes < call["weight"].nbytes:
        data[len(data) // 3] ^= 0x11


def write_a_wrong_value(_, call):
    call["kv_cache"][..., -1].zero_()


def keep_one_more_token(when):
    return lambda _, call: when(call) and call["logits"][-1].index_fill_(0, call["logits"][-1].argmin(), -9)


FAULTS = [
    ("linear", "linear", off_by_2_percent(lambda call: len(call["x"]) == 11)),
    ("linear", "_linear", off_by_2_percent(lambda call: call["x"].shape[-1] > 4096)),
    ("linear, compressed", "_pack_weight", change_a_byte_if_compressed),
    ("linear, quantised", "_linear", off_by_2_percent(lambda call: call.get("gated"))),
    ("linear, quantised", "_unpack_quantized", lambda _, call: call["scales"][-1].mul_(2)),
    ("linear, fused norm", "_linear", off_by_2_percent(lambda call: "norm" in call)),
    ("linear, separate up", "_linear", off_by_2_percent(lambda call: "up" in call)),
    ("LayerNorm", "_layer_norm", off_by_2_percent()),
    ("LayerNorm", "_linear", off_by_2_percent(lambda call: "norm" in call)),
    ("embedding", "_unpack_rows", off_by_2_percent()),
    ("embedding", "_pack_weight", change_a_byte_if_compressed),
    ("moe", "_moe", off_by_2_percent(lambda call: len(call["x"]) == 1)),
    ("moe", "_moe", lambda out, call: call["activation"] == 5 and out.mul_(1.02)),
    ("moe", "_pack_weight", change_a_byte_if_compressed),
    ("moe", "_moe", lambda out, call: call["activation"] == 6 and out.mul_(1.02)),
    ("moe", "_expert_linear", off_by_2_percent()),
    ("Mamba2", "_save_drafts", lambda _, call: call["saved"].mul_(1.5)),
    ("router", "_top_k", lambda chosen, call: chosen[-1, -1].add_(1)),
    ("router", "_route", lambda both, call: call["uses_sigmoid"] and both[1].view(torch.float32).mul_(1.02).any()),
    ("LoRA", "_add_lora", lambda _, call: call["y"][-1, 9].add_(0.5)),
    ("latent attention", "_latent_attention", off_by_2_percent()),
    ("latent attention", "_batched_linear", off_by_2_percent()),
    ("causal convolution", "_causal_conv", lambda _, call: call["state"][:, 0].mul_(1.5)),
    ("Mamba2", "_mamba2", lambda _, call: call["state"][:, 0].mul_(1.5)),
    ("gated delta rule", "_gated_delta_rule", lambda _, call: call["state"][:, 0].mul_(1.5)),
    ("all-reduce", "_all_reduce", off_by_2_percent()),
    ("write_kv_cache", "write_kv_cache", write_a_wrong_value),
    ("rotary embedding", "_rotary_write", write_a_wrong_value),
    ("rotary embedding", "_rotary_write", off_by_2_percent(lambda call: call["query_norm"] is not None)),
    ("paged_attention", "paged_attention", lambda out, call: call["kv_cache"].itemsize == 1 and out.mul_(1.02)),
    ("sampling", "_gumbel_sample", lambda tokens, call: call["temperature"] == 0 and tokens.clamp_(max=4999)),
    ("sampling", "_gumbel_sample", lambda tokens, call: call["temperature"] > 0 and tokens[::20].fill_(1)),
    ("top-k and top-p", "_top_k_top_p", keep_one_more_token(lambda call: call["p"] is None)),
    ("top-k and top-p", "_top_k_top_p", keep_one_more_token(lambda call: call["k"] is None)),
    ("logit bias", "_apply_logit_bias", lambda _, call: call["logits"][1, 2].sub_(0.5)),
    ("model runner", "_compute_slot_mapping", lambda _, call: call["slot_mapping"][-1].zero_()),
    ("model runner", "_get_prompt_logprobs_token_ids", lambda tokens, call: tokens.sub_(1)),
]


@pytest.mark.parametrize(("name", "op", "fault"), FAULTS, ids=[f"{name}-{op}" for name, op, _ in FAULTS])
def test_each_check_fails_on_a_fault_in_its_kernel(monkeypatch, name, op, fault):
    spoil(monkeypatch, op, fault)
    errors, dtypes = NATIVE_CHECKS[name]
    assert any(error > 1 for error in errors(torch.bfloat16 if torch.bfloat16 in dtypes else dtypes[0]))


@pytest.mark.native
@pytest.mark.parametrize("provider", PROVIDER_CHECKS)
def test_another_provider_is_checked_beside_the_native_kernels(provider, capsys, monkeypatch, request):
    if provider == "triton":
        request.getfixturevalue("triton_provider")
    if provider == "zentorch" and not _providers.zentorch_can_take(torch.float32):
        pytest.skip("needs zentorch")
    monkeypatch.setenv("CPU_OPS_PROVIDER", provider)
    only(monkeypatch, "write_kv_cache")  # It has float8 caches, which Triton refuses.

    def failed():
        status, checks = main(["check", "--json"]), json.loads(capsys.readouterr().out)["checks"]
        assert {check["op"] for check in checks if check["provider"] == provider} == set(PROVIDER_CHECKS[provider])
        return status, {(check["provider"], check["op"]) for check in checks if not check["passed"]}

    assert failed() == (0, set())
    assert os.environ["CPU_OPS_PROVIDER"] == provider
    spoil(monkeypatch, f"_{provider}_linear", lambda out, call: out.mul_(1.02))
    assert failed() == (1, {(provider, "linear")})
