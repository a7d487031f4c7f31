"""The real models that have golden files, and their prompts: a string is raw text, a list is a chat."""

MODELS = {
    "smollm2-135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smollm2-360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "gpt2-124m": "openai-community/gpt2",
    "distilgpt2": "distilbert/distilgpt2",
    "granite-moe-1b": "ibm-granite/granite-3.1-1b-a400m-instruct",
}


def _chat(*turns, system=None):
    messages = [{"role": "system", "content": system}] if system else []
    return messages + [
        {"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)
    ]


PROMPTS = [
    "The",
    "The capital of France is",
    "Once upon a time, in a village by the sea, there lived",
    "def fibonacci(n):\n    if n < 2:\n        return n\n",
    '#include <stdio.h>\n\nint main(void)\n{\n\tprintf("',
    "SELECT name, COUNT(*) FROM orders WHERE",
    '{"city": "Lisbon", "population": 545923, "districts": [',
    "2, 3, 5, 7, 11, 13, 17, 19,",
    "Shopping list:\n\n1. Eggs\n\n2. Flour\n\n3.",
    "Der schnelle braune Fuchs springt über",
    "今日は天気がいいので、",
    "Great game last night 🎉⚽   so     happy",
    "".join(f"On day {day} the crew rowed {day * 7 % 23 + 10} miles. " for day in range(1, 21)) + "In all,",
    _chat("What is the capital of Japan?"),
    _chat("Write a haiku about autumn."),
    _chat("What is 17 times 23? Show your work."),
    _chat("Explain why the sky is blue.", system="You answer like a pirate."),
    _chat("My name is Ada.", "Nice to meet you, Ada!", "What is my name?"),
    _chat("Traduis en anglais : « Où est la bibliothèque ? »"),
    _chat("Fix the bug:\n```python\nfor i in range(10)\n    print(i)\n```"),
]
