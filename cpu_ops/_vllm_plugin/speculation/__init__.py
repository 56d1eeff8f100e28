"""Speculative decoding that changes no output. docs/internals/speculation.md explains it.

choice.py       builds the speculator for a loaded model
verify.py       runs drafts through the model, and keeps those that it would have sampled
speculators.py  decides after each step what to draft
ngram.py, draft_model.py     the drafters; self_copy.py and checkpoints.py supply their models
heads.py, four_bits.py       find a model's MTP head, and make a copy of weights to draft with
acceptance.py, step_times.py     what `auto` measures
"""
