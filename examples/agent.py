"""An agent that knows nothing of Rollbook. It reads a question, and finds its model through OPENAI_BASE_URL."""

import json
import sys
from typing import Any

from calculator import calculate
from openai import OpenAI

PARAMETERS = {"type": "object", "properties": {"expression": {"type": "string"}}, "required": ["expression"]}
TOOLS: Any = [
    {
        "type": "function",
        "function": {"name": "calculate", "description": "Work out arithmetic.", "parameters": PARAMETERS},
    }
]

client = OpenAI()
messages: list[Any] = [{"role": "user", "content": sys.stdin.read()}]
while True:
    reply: Any = client.chat.completions.create(model="any", messages=messages, tools=TOOLS).choices[0].message
    messages.append(reply)
    if not reply.tool_calls:
        print(reply.content)
        break
    for call in reply.tool_calls:
        try:
            result = str(calculate(**json.loads(call.function.arguments)))
        except (ArithmeticError, AttributeError, SyntaxError, TypeError, ValueError) as error:
            result = f"Error: {error}"
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
