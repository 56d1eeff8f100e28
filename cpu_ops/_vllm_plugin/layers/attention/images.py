"""Bidirectional attention within an image, for models such as Gemma 3 and Gemma 4.

There, a token of an image also attends to the later tokens of that image. After a layer's causal pass, non-causal
passes compute those rows again. Each image is then a request of its own, which ends where the image ends.

A sliding window limits only how far back such a token sees, but the window of `paged_attention` reaches equally far in
both directions. That makes no difference to the last `window` tokens of an image. Earlier tokens take a further pass,
which leaves out the queries that are done. The op takes a request's queries to be its last tokens, so it sees the rest
as that much later than they are. A window that is as much wider then starts at the right key, and reaches further on:

    pass    queries, counted back from the image's end    window
    0       0  to  W - 1                                  W
    1       W  to 3W - 1                                  2W
    2       3W to 7W - 1                                  4W
"""

import itertools
from dataclasses import dataclass, field

import torch
from vllm.config import VllmConfig

from cpu_ops._vllm_plugin.layers.attention import metadata
from cpu_ops._vllm_plugin.layers.attention.metadata import StepMetadata


@dataclass
class ImagePass:
    """One call of `paged_attention`. Its `step.slot_mapping` holds the rows of its queries, not slots."""

    skipped: int  # How many tokens at the end of each image belong to earlier passes.
    window: int | None
    step: StepMetadata = field(default_factory=lambda: metadata.placeholder(2, slot=0))


def passes_for_layer(config: VllmConfig, window: int | None) -> list[ImagePass]:
    """Returns enough passes for the longest possible image, or none if the layer is causal throughout."""
    model = config.model_config
    if not model.is_mm_prefix_lm:
        return []
    if not window:
        return [ImagePass(0, None)]
    longest = getattr(model.hf_config, "mm_tokens_per_image", config.scheduler_config.max_num_batched_tokens)
    passes, skipped = [], 0
    while skipped < longest:
        passes.append(ImagePass(skipped, window + skipped))
        skipped += window + skipped
    return passes


def describe(
    step: StepMetadata, ranges: dict[int, list[tuple[int, int]]], skipped: int, window: int | None
) -> StepMetadata:
    """Returns the batch of one pass. `ranges` maps each request to the first and last positions of its images."""
    requests, lengths, rows = [], [], []
    for request, images in ranges.items():
        length, start, end = int(step.seq_lens[request]), *step.query_start_loc[request : request + 2].tolist()
        shift = end - length  # Adding this to a position gives its row in the batch.
        for first, last in images:
            image = range(max(first + shift, start), min(last + 1 + shift, end))
            left = image[: max(0, len(image) - skipped)]  # What earlier passes have not done.
            if queries := left[-window:] if window else left:
                requests.append(request)
                lengths.append(image.stop - shift)
                rows.append(queries)
    return StepMetadata(
        torch.tensor([*itertools.chain(*rows)], dtype=torch.int64),
        step.block_table[requests],
        torch.tensor([0, *itertools.accumulate(map(len, rows))], dtype=torch.int32),
        torch.tensor(lengths, dtype=torch.int32),
    )
