"""What the prefix cache reports, and whom it serves. test_batching.py shows that it changes no answer."""

from serving import Server


def ask(server, prompt, **fields):
    """The cached tokens and the choices of a greedy completion."""
    body = {"prompt": prompt, "max_tokens": 20, "temperature": 0, "ignore_eos": True, "logprobs": 2}
    reply = server.post("/v1/completions", body | {"return_token_ids": True} | fields)
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["choices"]


def prompt_of(theme, length):
    return [theme] + [index * 7 % 250 for index in range(length - 1)]


def test_whole_pages_are_reused_but_never_the_last_token(server):
    for theme, length, reused in [(11, 70, 64), (12, 64, 48), (13, 16, 0)]:
        cached, cold = ask(server, prompt_of(theme, length))
        assert cached == 0
        assert ask(server, prompt_of(theme, length)) == (reused, cold)


def test_a_page_counts_only_after_the_same_pages(server):
    ask(server, prompt_of(21, 70))
    assert ask(server, prompt_of(22, 70))[0] == 0
    changed = prompt_of(21, 70)
    changed[40] += 1
    assert ask(server, changed)[0] == 32


def test_the_next_turn_finds_the_answer_too(server):
    prompt = prompt_of(31, 30)
    answer = ask(server, prompt)[1][0]["token_ids"]
    assert ask(server, [*prompt, *answer, 5, 6])[0] == 48


def test_salts_keep_tenants_apart(server):
    prompt = prompt_of(41, 70)
    salts = [None, "alice", "bob", "alice", None]
    assert [ask(server, prompt, cache_salt=salt)[0] for salt in salts] == [0, 0, 0, 64, 64]


def test_prompts_that_arrive_together_compute_their_prefix_once(server):
    shared = prompt_of(51, 96)
    assert ask(server, [[*shared, last] for last in range(5)])[0] == 4 * 96


def test_it_can_be_turned_off(tiny_model):
    with Server(tiny_model(), "--no-enable-prefix-caching") as server:
        assert [ask(server, prompt_of(61, 70))[0] for _ in range(2)] == [0, 0]
