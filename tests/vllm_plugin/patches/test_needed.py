"""Every patch is still needed. needs.py shows why, with the patch left out."""

import importlib

import pytest

from tests.upstream.uses import patch_modules
from tests.vllm_plugin.process import in_process


def show_the_need(name, folder):
    if patch := getattr(patch_modules()[name], "PATCH", None):
        patch.targets = {}
    getattr(importlib.import_module("tests.vllm_plugin.patches.needs"), name)(folder)
    return {"proof": True}


@pytest.mark.parametrize("name", patch_modules())
def test_vllm_still_needs_it(name, tmp_path):
    assert in_process(show_the_need, name, tmp_path).proof
