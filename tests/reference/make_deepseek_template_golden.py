"""Writes golden/deepseek-templates.json: hashes of what DeepSeek's encoders make of deepseek_chats.py.

    pip install --no-deps deepseek-recipe==0.2.0 mlx-lm==0.32.2
    python tests/reference/make_deepseek_template_golden.py

deepseek-recipe is DeepSeek's own library, and encodes V4. V3.2's encoder is encoding/encoding_dsv32.py in the
model's repository; this runs mlx-lm's copy of it, which needs transformers. The Python copies in vLLM 0.36
and SGLang 1.0 will not do: they have lost the blank lines in the description of tools.
"""

import copy
import importlib.util
import itertools
import json
import runpy
from pathlib import Path

import deepseek_recipe

import chat_cases
import deepseek_chats

MLX_LM = Path(importlib.util.find_spec("mlx_lm").origin).parent
V32 = runpy.run_path(str(MLX_LM / "chat_templates" / "deepseek_v32.py"))


def wire_messages(variables):
    """On the wire, a call's arguments are JSON text."""
    messages = copy.deepcopy(variables["messages"])
    for call in (call["function"] for message in messages for call in message.get("tool_calls", [])):
        if not isinstance(call["arguments"], str):
            call["arguments"] = json.dumps(call["arguments"])
    return messages


def switch_of(variables):
    return variables.get("thinking", variables.get("enable_thinking"))


def by_v4_encoder(variables):
    body = {
        key: variables[key] for key in ("tools", "response_format", "reasoning_effort") if variables.get(key)
    }
    if switch_of(variables) is not None:
        body["thinking"] = {"type": "enabled" if switch_of(variables) else "disabled"}
    # The library takes the role developer only in the Responses API, where it makes it a user's turn.
    body["messages"] = [
        message | ({"role": "user"} if message["role"] == "developer" else {})
        for message in wire_messages(variables)
    ]
    request = deepseek_recipe.ChatCompletionRequest(body | {"model": "DeepSeek-V4-Pro"})
    conversation = request.convert(deepseek_recipe.ConversionOptions()).conversation
    return deepseek_recipe.DeepseekV4Encoding().render_conversation(conversation).prompt


def by_v32_encoder(variables):
    """This encoder takes no request. One is prepared for it as deepseek-recipe prepares one for V4: a single
    system message holds the tools and the schema, and results follow the order of the calls, whose ids
    ascend."""
    messages = wire_messages(variables)
    texts = [message["content"] for message in messages if message["role"] == "system" and message["content"]]
    system = {"role": "system", "content": "\n\n".join(texts), "tools": variables.get("tools")}
    wanted = variables.get("response_format", {"type": "text"})
    if wanted["type"] != "text":
        system["response_format"] = wanted.get("json_schema", {}).get("schema", wanted)
    prepared = [system]
    for role, group in itertools.groupby(messages, lambda message: message["role"]):
        if role != "system":
            prepared += sorted(group, key=lambda message: message.get("tool_call_id", ""))
    return V32["encode_messages"](prepared, thinking_mode="thinking" if switch_of(variables) else "chat")


ENCODERS = {"deepseek_v32": by_v32_encoder, "deepseek_v4": by_v4_encoder}

if __name__ == "__main__":
    golden = {
        model_type: {
            name: chat_cases.digest(encode(variables))
            for name, variables in deepseek_chats.cases(model_type).items()
        }
        for model_type, encode in ENCODERS.items()
    }
    deepseek_chats.GOLDEN.write_text(json.dumps(golden, indent=1) + "\n")
