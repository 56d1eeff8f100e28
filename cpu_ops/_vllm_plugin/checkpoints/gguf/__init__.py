"""Serves GGUF files.

`folder.py` turns a file's header into a folder that vLLM takes for a model, with a configuration and a tokenizer, once.
`loader.py` then fills the model's layers from the file itself.
"""

LOAD_FORMAT = "cpu_ops_gguf"
