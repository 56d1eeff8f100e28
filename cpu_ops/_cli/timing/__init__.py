"""The timing harness, shared by `cpu-ops bench` and the scripts in benchmarks/.

rounds      times contestants in turns, and keeps every round's figures
roofline    pins the threads, and measures the machine's compute peak and memory bandwidth
measure     times one kernel call against that roofline and its peers
cases       lists the kernel calls of `cpu-ops bench`; stock_vllm has vLLM's versions of them
report      writes medians and ranges as text
picture     draws bar charts, and is the only module that needs matplotlib
"""
