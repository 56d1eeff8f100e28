"""The commands of docs/recipes.md, as they are written there."""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.vllm_plugin import process

PAGE = (Path(__file__).parents[2] / "docs/recipes.md").read_text()
RECIPES = dict(re.findall(r"## (\w+)\n\n```sh\n(.*?)```", PAGE, re.DOTALL))
FLAGS = ["--enforce-eager", "--kv-cache-memory-bytes", str(1 << 29)]
pytestmark = pytest.mark.skipif(not shutil.which("curl"), reason="the recipes use curl")


def follow(name, folder, *flags):
    """Returns the answer to the recipe's request. That in the server's last line must get one too."""
    start, _, request = RECIPES[name].partition("\n")
    with process.serve(shlex.split(start)[2], [*FLAGS, *flags], folder / "log", ready="Ready. Try") as server:
        suggested = re.search(r"Ready\. Try: (.*)", server.log.read_text())[1]
        commands = (request.replace(":8000", f":{server.port}"), suggested)
        answers = [subprocess.check_output([*shlex.split(x), "--silent", "--fail"], cwd=folder) for x in commands]
    return json.loads(answers[0])


@pytest.mark.slow
def test_tools(tmp_path):
    [call] = follow("Tools", tmp_path, "--max-model-len", "2048")["choices"][0]["message"]["tool_calls"]
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == ("get_weather", {"city": "Paris"})


def test_a_template_with_a_known_format_turns_tool_calls_on(tmp_path):
    template = (
        '{{ messages[0].content }}{% if tools %} Answer <tool_call>{"name": 1, "arguments": 2}</tool_call>{% endif %}'
    )
    request = json.loads(shlex.split(RECIPES["Tools"])[-1]) | {"max_tokens": 2}
    flags = [*FLAGS, "--chat-template", template]
    with process.serve("HuggingFaceTB/SmolLM2-135M-Instruct", flags, tmp_path / "log") as server:
        assert server.post("/v1/chat/completions", **request)["choices"]
        assert "Tool calls are on, with the parser hermes" in server.log.read_text()


@pytest.mark.slow
def test_embeddings(tmp_path):
    assert [len(x["embedding"]) for x in follow("Embeddings", tmp_path)["data"]] == [384, 384]


@pytest.mark.slow
def test_reranking(tmp_path):
    assert [x["index"] for x in follow("Reranking", tmp_path)["results"]] == [1, 0]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="it speaks the text")
def test_speech(tmp_path):
    subprocess.run(["espeak-ng", "-s", "130", "-w", tmp_path / "speech.wav", "Hello, how are you today?"], check=True)
    assert "how are you" in follow("Speech", tmp_path)["text"].lower()
