"""Steps OpenVINO GenAI's batching engine. It runs in OpenVINO's own environment, so it imports nothing of ours.

It takes a GGUF file, and the bits of its board. For each line of JSON that it reads, `[prompts, tokens]`, it prints
when each request got each of its tokens.
"""

import json
import sys
import time

import numpy
import openvino
import openvino_genai

# By default it rounds activations and the KV cache to 8 bits, which no other contestant of 16 bits does.
# Those of 4 bits round activations too.
_SETTINGS = {
    "16": {"KV_CACHE_PRECISION": "f16", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0},
    "4": {"KV_CACHE_PRECISION": "f16"},
}


def main() -> None:
    scheduler = openvino_genai.SchedulerConfig()
    scheduler.cache_size, scheduler.max_num_batched_tokens, scheduler.enable_prefix_caching = 1, 2048, False
    engine = openvino_genai.ContinuousBatchingPipeline(sys.argv[1], scheduler, "CPU", _SETTINGS[sys.argv[2]])
    for line in sys.stdin:
        prompts, tokens = json.loads(line)
        sampling = openvino_genai.GenerationConfig(max_new_tokens=tokens, ignore_eos=True)
        start = time.perf_counter()
        requests = [engine.add_request(i, openvino.Tensor(numpy.array([x])), sampling) for i, x in enumerate(prompts)]
        arrivals: list[list[float]] = [[] for _ in requests]
        while engine.has_non_finished_requests():
            engine.step()
            for request, times in zip(requests, arrivals, strict=True):
                if request.can_read() and any(output.generated_ids for output in request.read().values()):
                    times.append(time.perf_counter() - start)
        print(json.dumps(arrivals), flush=True)


if __name__ == "__main__":
    main()
