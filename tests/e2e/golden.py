"""Compares a server with the golden files that tests/reference/make_golden.py wrote."""

import json
import math

from serving import ROOT

FLOAT32_TOLERANCE = 1e-3
DEFAULT_DTYPE_TOLERANCE = 0.1
ALL = slice(None)


def lines(name):
    return list(map(json.loads, (ROOT / "tests/reference/golden" / f"{name}.jsonl").read_text().splitlines()))


def load(name, longest_prompt=math.inf, part=ALL):
    return [case for case in lines(name)[part] if len(case["prompt_ids"]) <= longest_prompt]


def greedy_tokens(case):
    return [top[0][0] for top in case["steps"]]


def top_logprobs(choice, first=0):
    """For each step of a `Server.complete` choice from `first` on, the logprobs by token id."""
    return [
        {int(token.removeprefix("token_id:")): logprob for token, logprob in top.items()}
        for top in choice["logprobs"]["top_logprobs"][first:]
    ]


def assert_matches_in_float32(server, name, longest_prompt=math.inf, part=ALL):
    """The same greedy tokens, and the same logprobs for each of the reference's likeliest tokens."""
    cases = load(name, longest_prompt, part)
    choices = server.complete(
        [case["prompt_ids"] for case in cases], max_tokens=len(cases[0]["steps"]), logprobs=10
    )
    errors = []
    for case, choice in zip(cases, choices, strict=True):
        assert choice["token_ids"] == greedy_tokens(case), f"after {case['prompt_ids']}"
        chosen = choice["logprobs"]["token_logprobs"]
        for expected, logprob, top in zip(case["steps"], chosen, top_logprobs(choice), strict=True):
            errors += [abs(logprob - expected[0][1])] + [abs(top[token] - value) for token, value in expected]
    print(f"{name}: largest logprob error {max(errors):.2g}")
    assert max(errors) <= FLOAT32_TOLERANCE


def assert_close_in_default_dtype(server, name, longest_prompt=math.inf, part=ALL):
    """Each chosen token has the reference's logprob for it.

    Rounding may decide a near tie the other way. The comparison then goes on from the reference's choice, so
    that every step is checked.
    """
    errors = []
    pending = [(case["prompt_ids"], case["steps"]) for case in load(name, longest_prompt, part)]
    while pending:
        choices = server.complete(
            [prompt for prompt, _ in pending], max_tokens=max(len(steps) for _, steps in pending)
        )
        diverged = []
        for (prompt, steps), choice in zip(pending, choices, strict=True):
            for index, top in enumerate(steps):
                token, expected = choice["token_ids"][index], dict(top)
                assert token in expected, f"after {prompt}, step {index} chose {token}; expected {top}"
                errors.append(abs(choice["logprobs"]["token_logprobs"][index] - expected[token]))
                if token != top[0][0]:
                    if steps[index + 1 :]:
                        diverged.append(
                            (prompt + choice["token_ids"][:index] + [top[0][0]], steps[index + 1 :])
                        )
                    break
        pending = diverged
    print(f"{name}: largest logprob error {max(errors):.2g}")
    assert max(errors) <= DEFAULT_DTYPE_TOLERANCE
