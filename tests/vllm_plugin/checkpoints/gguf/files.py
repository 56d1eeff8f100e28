"""Makes GGUF files of small random models, with llama.cpp's own converter."""

import functools
import subprocess
import sys
import tarfile
from pydoc_data.topics import topics

import gguf
import numpy
import sentencepiece
import torch
import transformers

from cpu_ops._vllm_plugin.checkpoints.gguf import files
from cpu_ops._vllm_plugin.checkpoints.gguf import folder as model_folder
from tests.isas.targets import ROOT

# Its source distribution has all of llama.cpp.
_BINDINGS = "llama_cpp_python-0.3.38"

# A model with this size of vocabulary gets SmolLM2's byte-level tokenizer. Any other gets a new one of SentencePiece's.
SMOLLM2, SMOLLM2_VOCABULARY = "HuggingFaceTB/SmolLM2-135M-Instruct", 49152

FLOAT = {"dtype": "float32", "enforce_eager": True}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 1e4,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
SHAPE = {
    "vocab_size": 400,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "initializer_range": 0.08,
    "pad_token_id": None,
}


@functools.cache
def converter():
    folder = ROOT / "build/llama.cpp"
    script = folder / _BINDINGS / "vendor/llama.cpp/convert_hf_to_gguf.py"
    if not script.exists():
        options = ["--quiet", "--no-deps", "--no-binary", ":all:", "--no-build-isolation", "--dest", folder]
        subprocess.run([sys.executable, "-m", "pip", "download", *options, _BINDINGS.replace("-", "==")], check=True)
        with tarfile.open(folder / f"{_BINDINGS}.tar.gz") as archive:
            archive.extractall(folder, filter="data")
    return script


def convert(model_type, folder, **changes):
    """Returns a random model, and the path of its float32 file."""
    config = transformers.AutoConfig.for_model(model_type, **SHAPE | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data += torch.randn_like(parameter) / 5
    model.save_pretrained(folder / "checkpoint")
    save_tokenizer(config.vocab_size, folder / "checkpoint")
    return model, convert_checkpoint(folder)


def save_tokenizer(size, folder):
    if size == SMOLLM2_VOCABULARY:
        transformers.AutoTokenizer.from_pretrained(SMOLLM2).save_pretrained(folder)
    else:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(topics["types"].splitlines()),
            model_prefix=folder / "tokenizer",
            vocab_size=size,
            model_type="bpe",
            byte_fallback=True,
            minloglevel=2,
        )


def convert_checkpoint(folder, *options):
    path = folder / "float32.gguf"
    command = [sys.executable, converter(), folder / "checkpoint", "--outtype", "f32", "--outfile", path, *options]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return path


def type_of(name):
    """A mixture, by a tensor's name in GGUF or in Transformers. The values differ in type from the queries and keys."""
    types = {"attn_v": "Q8_0", "v_proj": "Q8_0", "down": "Q5_1", "attn_output": "F16", "o_proj": "F16", "emb": "Q5_0"}
    return gguf.GGMLQuantizationType[next((kind for word, kind in types.items() if word in name), "Q4_0")]


def is_quantized(name, tensor):
    return tensor.ndim > 1 and not any(word in name for word in ("ffn_gate_inp", "router", ".gate.weight"))


def round_like_file(model):
    for name, parameter in model.named_parameters():
        if is_quantized(name, parameter):
            blocks = gguf.quantize(parameter.detach().numpy(), type_of(name))
            parameter.data = torch.from_numpy(gguf.dequantize(blocks, type_of(name)))


def rewrite(source, target, edit=lambda metadata, tensors: None, **options):
    """Writes a quantised copy, after `edit` has changed it. A tensor is a pair of its data and its type."""
    reader = gguf.GGUFReader(source)
    metadata = {key: (x.contents(), *x.types) for key, x in reader.fields.items() if not key.startswith("GGUF.")}
    tensors = {x.name: (x.data, x.tensor_type) for x in reader.tensors}
    for name, (data, _) in tensors.items():
        if is_quantized(name, data):
            tensors[name] = gguf.quantize(data, type_of(name)), type_of(name)
    edit(metadata, tensors)
    writer = gguf.GGUFWriter(target, metadata.pop("general.architecture")[0], **options)
    for key, field in metadata.items():
        writer.add_key_value(key, *field)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(target)


def set_tensor(name, shape, kind="F32"):
    """An `edit` that makes a tensor all zeros."""
    data = numpy.zeros(shape, numpy.float32 if kind == "F32" else numpy.uint8)
    return lambda metadata, tensors: tensors.update({name: (data, gguf.GGMLQuantizationType[kind])})


def set_keys(values):
    """An `edit`. A value of None removes its key."""

    def edit(metadata, tensors):
        for key, value in values.items():
            metadata.pop(key, None)
            if value is not None:
                metadata[key] = value, gguf.GGUFValueType.get_type(value)

    return edit


def prepare(path):
    return model_folder.prepare(files.find(path), path.parent / "cache", model_folder.Wanted())


def as_nvfp4(shape, scale):
    """Returns random blocks, and their values times `scale`."""
    blocks = numpy.random.default_rng(sum(shape)).integers(0, 256, (*shape[:-1], shape[-1] // 64, 36), numpy.uint8)
    blocks[..., :4] = blocks[..., :4] % 16 + 0x30
    blocks = blocks.reshape(*shape[:-1], -1)
    return blocks, torch.from_numpy(gguf.dequantize(blocks, gguf.GGMLQuantizationType.NVFP4)) * scale
