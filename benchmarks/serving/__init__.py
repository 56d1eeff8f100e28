"""Times serving end to end, against stock vLLM, llama.cpp and the machine's roofline."""
