"""/ui in headless Chromium, worked by keyboard."""

import json
import os
import signal
import warnings

import pytest

import pooling_models
import tiny_models
from browser import CHROMIUM, Browser
from serving import Server, wait_until
from tiny_tokenizer import END_OF_TURN, EOS

MARKUP = "<script>window.ran = 1</script><img src=x onerror='window.ran = 2'>"
KEY = "open-sesame"


@pytest.fixture(scope="module")
def chromium():
    if not CHROMIUM:
        warnings.warn("/ui is NOT TESTED: there is no Chromium", stacklevel=1)
        pytest.skip("install chromium-headless-shell")
    with Browser() as running:
        yield running


@pytest.fixture
def browser(chromium):
    chromium.set_window(1400, 900)
    yield chromium
    chromium.open("about:blank")
    complaints, chromium.complaints = chromium.complaints, []
    assert not complaints


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    """A model that is named MARKUP, and says it."""
    token = END_OF_TURN + 1
    folder = tiny_models.write_reciter(tmp_path_factory.mktemp("hostile"), [*b"Hi", token, EOS])
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    added = tokenizer["added_tokens"]
    added.append(added[0] | {"id": token, "content": MARKUP, "special": False})
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    with Server(folder, "-tp", 2, "--served-model-name", MARKUP, "other", "--enable-log-requests") as server:
        yield server


def visit(browser, server):
    browser.open(f"{server.url}/ui")
    browser.wait_for("#state", "Serving")
    browser.wait_for("#model", server.name)


def say(browser, text):
    browser.focus("#prompt")
    browser.type(text)
    browser.press("Enter")


def test_markup_from_the_model_stays_text(browser, hostile):
    visit(browser, hostile)
    say(browser, "<b>first</b>")
    browser.wait_for(".reply .note", "4 tokens")
    assert browser.texts(".user") == ["<b>first</b>"]
    assert browser.texts(".reply .text") == ["Hi" + MARKUP]
    assert browser.texts("#model-name") == [MARKUP]
    assert browser.evaluate(
        "[window.ran ?? 0, document.querySelectorAll('script, img, .user b').length]"
    ) == [0, 1]
    assert {url.rsplit("/", 1)[0] for url in browser.requests if not url.startswith("data:")} == {
        hostile.url + folder for folder in ("", "/v1", "/v1/chat")
    }

    browser.evaluate("document.getElementById('model').value = 'other'")
    say(browser, "again")
    line = wait_until(lambda: next((one for one in hostile.log.splitlines() if "again" in one), None), "it")
    assert all(part in line for part in ('model="other"', "<b>first</b>", "Hi" + MARKUP))


def test_the_policy_forbids_markup_and_other_scripts(browser, hostile):
    visit(browser, hostile)
    with pytest.raises(AssertionError, match="TrustedHTML"):
        browser.evaluate("document.body.innerHTML = '<p>'")
    browser.evaluate(
        "document.head.append(Object.assign(document.createElement('style'), {textContent: 'a {}'}))"
    )
    wait_until(lambda: browser.evaluate("1") and "style-src" in str(browser.complaints), "a violation")
    browser.complaints.clear()


def test_a_refusal_is_shown_and_the_text_comes_back(browser, hostile):
    visit(browser, hostile)
    text = "x" * tiny_models.CONTEXT
    say(browser, text)
    browser.wait_for(".reply .error", "--max-model-len")
    assert browser.evaluate("document.getElementById('prompt').value") == text


def test_shards_and_plots_follow_the_server(browser, hostile):
    visit(browser, hostile)
    shards = hostile.shards()
    assert browser.texts(".shard .place") == [f"{shard['host']} · pid {shard['pid']}" for shard in shards]
    hostile.complete("Go", max_tokens=400)
    wait_until(lambda: browser.texts(".reading b")[0] not in ("–", "0"), "a rate")
    os.kill(shards[1]["pid"], signal.SIGKILL)
    browser.wait_for(".failure", "shard 1")
    browser.wait_for(".replica", "1 restart")


def test_it_fits_a_narrow_window_and_follows_the_theme(browser, hostile):
    visit(browser, hostile)
    colors = set()
    for width, scheme in [(340, "dark"), (1000, "light")]:
        browser.set_window(width, 700, scheme)
        assert browser.evaluate("document.documentElement.scrollWidth") <= width
        colors.add(browser.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(colors) == 2


def test_a_pause_and_a_sleep_are_explained(browser, tiny_model):
    with Server(tiny_model(), "--enable-admin-routes") as server:
        visit(browser, server)
        for path, state, way_out in (("/pause", "Paused", "/resume"), ("/sleep", "Sleeping", "/wake_up")):
            server.post(path, {})
            browser.wait_for("#state", state)
            browser.wait_for("#notice", way_out)
        server.post("/wake_up", {})
        browser.wait_for("#state", "Serving")


def test_a_key_a_prefix_a_stop_and_a_new_server(browser, tmp_path):
    """The model has no chat template, so the box completes text."""
    folder = tiny_models.write_reciter(tmp_path / "plain", [*b"ab"])
    config = json.loads((folder / "config.json").read_text()) | {"max_position_embeddings": 1 << 20}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text("{}")
    flags = ["--api-key", KEY, "--root-path", "/llm", "--threads", 1]
    with Server(folder, *flags) as server:
        browser.open(f"{server.url}/llm/ui")
        browser.wait_for("#key-form")
        browser.type("wrong €")
        browser.press("Enter")
        browser.wait_for("#key-error", "refused")
        browser.type(KEY)
        browser.press("Enter")
        browser.wait_for("#chat-title", "Complete")
        browser.wait_for("#model", folder.name)

        browser.type("Go")
        for value in ("0", "1000000"):
            browser.press("Tab")
            browser.type(value)
        browser.press("Enter")
        browser.wait_for(".reply .text", "abab")
        assert browser.texts("#send") == ["Stop"]
        browser.press("Escape")
        browser.wait_for(".reply .note", "Stopped")
        wait_until(lambda: "finish=abort" in server.log, "the server to stop generating")
        assert all(url.startswith((f"{server.url}/llm/", "data:")) for url in browser.requests)
        server.stop()

    browser.wait_for("#state", "Unreachable")
    with Server(folder, *flags, "--port", server.port, "--served-model-name", "next"):
        browser.wait_for("#state", "Serving")
        browser.wait_for("#model", "next")


@pytest.mark.parametrize(
    ("name", "task", "title", "text", "shown"),
    [
        ("xlm-roberta-dense", "auto", "Embed", "oars", "1.000 to “oars”"),
        ("bert-pairs", "score", "Rank", "ships\noars\nsails", "sails"),
        ("roberta", "auto", "Classify", "oars", "["),
    ],
)
def test_a_model_that_does_not_generate(browser, tmp_path, name, task, title, text, shown):
    with Server(pooling_models.write_model(tmp_path, pooling_models.MODELS[name]), "--task", task) as server:
        visit(browser, server)
        assert browser.texts("#chat-title") == [title] and "Generated" not in browser.texts("h2")
        for _ in range(2):
            say(browser, text)
            browser.wait_for(".reply .note", "tokens")
        assert shown in browser.texts(".reply .text")[-1]
