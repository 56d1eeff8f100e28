"""A damaged file gets a refusal that names it and the cause, soon and in little memory."""

import random
import resource
import shutil
import signal
import struct

import gguf
import psutil
import pytest

from cpu_ops._vllm_plugin.checkpoints.gguf import files, folder, header
from cpu_ops._vllm_plugin.refusal import Refusal
from tests.vllm_plugin.checkpoints.gguf.files import FLOAT, prepare, rewrite, set_keys, set_tensor
from tests.vllm_plugin.engine import run_engine
from tests.vllm_plugin.process import in_process


@pytest.fixture
def path(llama, tmp_path):
    return rewrite(llama[1], tmp_path / "model.gguf")[0]


def test_the_header_is_read_as_the_package_gguf_reads_it(path):
    keys, tensors = header.read(path)
    reader = gguf.GGUFReader(path)
    assert keys == {name: x.contents() for name, x in reader.fields.items() if not name.startswith("GGUF.")}
    expected = [(x.name, x.tensor_type.name, x.data_offset, x.n_bytes) for x in reader.tensors]
    assert [(x.name, x.type_name, x.offset, x.size) for x in tensors] == expected
    assert header.TENSOR_TYPES.items() <= {int(x): x.name for x in gguf.GGMLQuantizationType}.items()


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (set_tensor("blk.1.ffn_up.weight", (2, 66), "TQ2_0"), "blk.1.ffn_up.weight has the type TQ2_0, which"),
        (set_tensor("blk.1.ffn_up.weight", (2, 128)), r"ffn_up.weight has the shape \[2, 128\], but must have \[192,"),
        (set_tensor("blk.1.ffn_up.scale", (1,)), "it has a tensor blk.1.ffn_up.scale, which"),
        (set_tensor("rope_freqs.weight", (16,)), "rope_freqs.weight scales the rotary embedding otherwise"),
        (set_tensor("output_norm.weight", (128,)), "output_norm.weight is all zeros, as after a download that stopped"),
        (set_tensor("blk.1.ffn_up.weight", (192, 128)), "blk.1.ffn_up.weight is all zeros"),
        (lambda metadata, tensors: tensors.pop("blk.0.ffn_norm.weight"), "it has no tensor blk.0.ffn_norm.weight"),
        (set_keys({"llama.block_count": None}), "it has no llama.block_count"),
        (set_keys({"llama.block_count": 1 << 30}), "llama.block_count is 1073741824, but must be from 1 to 1,024"),
        (set_keys({"llama.block_count": "2"}), "llama.block_count is '2', but must be an integer"),
        (set_keys({"llama.context_length": 1 << 30}), "llama.context_length is"),
        (set_keys({"llama.attention.head_count": 0}), "llama.attention.head_count is 0"),
        (set_keys({"llama.attention.head_count_kv": 3}), "head_count_kv is 3, but must be a divisor"),
        (set_keys({"llama.attention.layer_norm_rms_epsilon": float("nan")}), "rms_epsilon is nan"),
        (set_keys({"llama.rope.freq_base": -1.0}), "freq_base is -1.0"),
        (set_keys({"tokenizer.ggml.eos_token_id": 400}), "eos_token_id is 400, but must be from 0 to 399"),
        (set_keys({"tokenizer.ggml.scores": [0.0]}), "scores is .* at least 400 values"),
        (set_keys({"tokenizer.ggml.tokens": ["a"] * 400}), "tokens has 'a' twice"),
        (set_keys({"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "gpt-2"}), "it has no tokenizer.ggml.merges"),
    ],
)
def test_an_impossible_model_is_refused_with_the_cause(llama, edit, reason, tmp_path):
    with pytest.raises(Refusal, match=f"cpu-ops cannot serve .*model.gguf: .*{reason}"):
        prepare(*rewrite(llama[1], tmp_path / "model.gguf", edit))


def test_a_layer_that_adds_nothing_is_no_damage(llama, tmp_path):
    assert prepare(*rewrite(llama[1], tmp_path / "m.gguf", set_tensor("blk.1.ffn_down.weight", (128, 192)))).is_dir()


def overwrite_after(path, name, skipped, replacement):
    data = bytearray(path.read_bytes())
    at = data.index(name.encode()) + len(name) + skipped
    data[at : at + len(replacement)] = replacement
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("name", "skipped", "replacement", "reason"),
    [
        ("tokenizer.ggml.tokens", 15, b"\x40", "damaged at tokenizer.ggml.tokens: its keys would hold over 4,194,304"),
        ("tokenizer.ggml.tokens", 23, b"\x40", "damaged at tokenizer.ggml.tokens: its header would take over 128 MiB"),
        ("tokenizer.ggml.tokens", 4, struct.pack("<IQ", 9, 1) * 2000, "at tokenizer.ggml.tokens: .* array of arrays"),
        ("GGUF", 0, b"\0\0\0\3", "it is big-endian"),
        ("GGUF", 11, b"\x40", "it counts over 65,536 tensors or keys"),
        ("blk.1.attn_norm.weight", 16, bytes(8), "overlaps another tensor"),
    ],
    ids=["an array's length", "a string's length", "nesting", "byte order", "a count", "an offset"],
)
def test_a_damaged_header_is_refused_at_its_place(path, name, skipped, replacement, reason):
    overwrite_after(path, name, skipped, replacement)
    with pytest.raises(Refusal, match=f"cpu-ops cannot serve {path}: .*{reason}"):
        prepare(path)


@pytest.mark.parametrize("length", [0, 3, 20, 2000, -40])
def test_a_cut_file_is_refused_by_its_name(llama, length, tmp_path):
    parts = rewrite(llama[1], tmp_path / "model.gguf", split_max_tensors=8)
    parts[1].write_bytes(parts[1].read_bytes()[:length])
    with pytest.raises(Refusal, match=f"cpu-ops cannot serve {parts[1]}: it is cut short"):
        prepare(parts[0])


def test_a_part_that_is_a_copy_of_another_is_refused(llama, tmp_path):
    parts = rewrite(llama[1], tmp_path / "model.gguf", split_max_tensors=8)
    shutil.copy(parts[1], parts[2])
    with pytest.raises(Refusal, match=f"{parts[2]}: its name makes it part 3, but its split.no is that of another"):
        prepare(parts[0])


def test_a_damaged_scale_is_refused_by_the_name_of_its_tensor(llama, tmp_path):
    def damage(metadata, tensors):
        tensors["blk.1.ffn_down.weight"][0][5, 1] = 0xFF

    [path] = rewrite(llama[1], tmp_path / "model.gguf", damage)
    log = run_engine(None, path, max_model_len=512, **FLOAT).log
    assert "blk.1.ffn_down.weight is damaged: block 0 of row 5 has a scale that is not finite" in log


def fuzz(path, rounds):
    """Each file must be refused, or give a folder that Transformers reads."""
    import transformers

    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (2 << 30), resource.RLIM_INFINITY))
    signal.alarm(300)
    whole, draw, refusals = path.read_bytes(), random.Random(0), []
    end, tokens = min(x.offset for x in header.read(path)[1]), whole.index(b"tokenizer.ggml.tokens")
    after_tokens = whole.index(b"tokenizer.ggml.bos_token_id")
    for _ in range(rounds):
        data = bytearray(whole)
        for _ in range(draw.choice([1, 1, 3])):
            at = draw.randrange(*draw.choice([(0, tokens + 64), (0, tokens + 64), (0, end), (after_tokens, end)]))
            extreme = draw.choice([b"\0\0\0\0", b"\xff\xff\xff\x7f", b"\xff\xff\xff\xff", b"\x09\0\0\0"])
            new = draw.choice([extreme, bytes([data[at] ^ 1 << draw.randrange(8)])])
            data[at : at + len(new)] = new
        path.write_bytes(data)
        try:
            prepared = prepare(path)
        except Refusal as error:
            refusals.append(str(error))
        else:
            transformers.AutoConfig.from_pretrained(prepared)
            transformers.AutoTokenizer.from_pretrained(prepared / folder.TOKENIZER).encode("a b")
            shutil.rmtree(prepared)
    return {"refusals": refusals}


def test_fuzzing_the_header(path):
    refusals = in_process(fuzz, path, 500).refusals
    assert 200 < len(refusals) < 500
    assert all(x.startswith(f"cpu-ops cannot serve {path}: ") for x in refusals)


def test_a_file_that_has_changed_is_read_again(llama, path):
    first = prepare(path)
    assert prepare(path) == first
    rewrite(llama[1], path, lambda metadata, tensors: tensors.pop("output.weight"))
    assert prepare(path) != first
    assert "output.weight" not in folder.read_index(prepare(path)).tensors


@pytest.mark.parametrize("name", ["config.json", "gguf_index.json", "tokenizer/tokenizer.json", "checksum", "stray"])
def test_a_damaged_folder_in_the_cache_is_made_again(path, name):
    def contents():
        return {x: x.read_bytes() for x in prepare(path).rglob("*") if x.is_file()}

    before = contents()
    (prepare(path) / name).write_text("{")
    assert contents() == before


def test_a_cache_that_cannot_be_written_is_named(path):
    with pytest.raises(Refusal, match=f"{path}/cache cannot be written .*VLLM_CACHE_ROOT"):
        folder.prepare(files.find(path), path / "cache", folder.Wanted())
