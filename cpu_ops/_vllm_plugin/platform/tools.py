"""Chooses vLLM's parser of tool calls for a model, by what its chat template tells it to write."""

from typing import Any

from vllm.renderers.chat_utils import load_chat_template
from vllm.renderers.hf import resolve_chat_template
from vllm.tool_parsers import ToolParserManager

from cpu_ops._vllm_plugin import logger

# The first parser wins whose marks are all in the template. Several formats open a call with <tool_call>.
_MARKS = {
    "qwen3_coder": ("<tool_call>", "<function=", "<parameter="),
    "glm47": ("<tool_call>", "<arg_key>", "[gMASK]"),
    "hermes": ("<tool_call>", '"arguments":'),
    "granite": ("<|tool_call|>", "JSON list"),
    "gemma4": ("<|tool_call>", "call:"),
    "lfm2": ("<|tool_call_start|>",),
    "llama3_json": ("<|start_header_id|>ipython", '"parameters": '),
    "mistral": ("[TOOL_CALLS]",),
    "openai": ("<|channel|>", "functions."),
}
_A_TOOL = {"type": "function", "function": {"name": "tool"}}


def parser_for(template: str) -> str | None:
    text = template.replace('\\"', '"')  # As in a string of the template.
    return next((name for name, marks in _MARKS.items() if all(mark in text for mark in marks)), None)


def turn_on(args: Any, engine: Any) -> None:
    """Sets vLLM's two flags, unless the user has named a parser."""
    tokenizer = engine.renderer.tokenizer
    if args.tool_call_parser or tokenizer is None:
        return
    given = load_chat_template(args.chat_template)
    template = resolve_chat_template(tokenizer, given, [_A_TOOL], model_config=engine.model_config)
    if not (name := parser_for(template or "")):
        return
    try:
        ToolParserManager.get_tool_parser(name)(tokenizer)
    except (RuntimeError, ValueError) as error:  # It needs special tokens that this tokenizer lacks.
        logger.info("Tool calls are off, since the parser %s does not fit: %s", name, error)
        return
    args.enable_auto_tool_choice, args.tool_call_parser = True, name
    logger.info("Tool calls are on, with the parser %s; --tool-call-parser chooses another", name)
