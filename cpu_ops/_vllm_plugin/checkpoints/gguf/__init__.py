"""Serves GGUF files, each with the meaning that llama.cpp gives it.

    arguments.py       gives vLLM a folder in place of the model's name
    files.py, hub.py   find the model's files, whose headers header.py reads
    folder.py          writes that folder, once, from what these make of the header's keys:
        architectures/, rotary.py, tensors.py     the model's configuration, and the sources.py of its tensors
        vocabulary.py, splits.py, tokenizer.py    its tokenizer
        defaults.py                               its sampling and pooling
    loader.py          fills the model's layers from the files themselves

A ValueError from the modules under folder.py has the reason alone, and folder.py adds the name of the file.
"""

LOAD_FORMAT = "cpu_ops_gguf"
