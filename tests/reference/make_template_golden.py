"""Writes what transformers renders: golden/jinja.jsonl for jinja_cases.txt, and golden/chat-templates.json,
which holds only hashes, for the real templates in $TRIREME_TEST_DATA/chat-templates.

    TRIREME_TEST_DATA=FOLDER python tests/reference/make_template_golden.py

Needs transformers and jinja2. In both files null means that rendering fails.
"""

import json
import os
from datetime import date
from pathlib import Path

from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast
from transformers.utils.chat_template_utils import _compile_jinja_template

import chat_cases

HERE = Path(__file__).parent

VARIABLES = {
    "text": "Héllo 世界 😀",
    "nul": "a\0b",
    "digits": [3, 1, 4, 1, 5],
    "nested": [[1, 2], [3]],
    "numbers": [1, 1.0, 2**53 + 1, 2**70, -1e-7, float("inf"), float("nan")],
    "person": {"name": "Ann", "age": 30},
    "people": [
        {"name": "bo", "age": 30, "pet": {"kind": "cat"}},
        {"name": "Al", "age": 30},
        {"name": "Cy", "age": 7},
    ],
    "schema": {"items": 1, "pop": 2, "update": 3},
    "large": {f"k{number}": number for number in range(40)},
}


def render_case(template):
    try:
        return _compile_jinja_template(template).render(VARIABLES)
    except Exception:
        return None


def write_jinja_golden():
    """The first line is the variables, and each other is [template, output]."""
    rows = [VARIABLES]
    for line in (HERE / "jinja_cases.txt").read_text().split("\n"):
        if line and not line.startswith("#"):
            template = line.translate(str.maketrans("⏎␍⇥", "\n\r\t"))
            rows.append([template, render_case(template)])
    lines = [json.dumps(row, ensure_ascii=False) + "\n" for row in rows]
    (HERE / "golden" / "jinja.jsonl").write_text("".join(lines))


def hash_conversation(tokenizer, template, variables):
    options = dict(variables)
    try:
        text = tokenizer.apply_chat_template(
            options.pop("messages"), chat_template=template, tokenize=False, **options
        )
    except Exception:
        return None
    return chat_cases.digest(text, [date.today()])


def write_chat_golden():
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()), **chat_cases.SPECIAL_TOKENS)
    golden = {}
    for path in sorted(Path(os.environ["TRIREME_TEST_DATA"], "chat-templates").glob("*.jinja")):
        template = path.read_text()
        golden[path.name] = {"source": chat_cases.digest(template)} | {
            name: hash_conversation(tokenizer, template, variables)
            for name, variables in chat_cases.CONVERSATIONS.items()
        }
    chat_cases.GOLDEN.write_text(json.dumps(golden, indent=1) + "\n")


if __name__ == "__main__":
    write_jinja_golden()
    write_chat_golden()
