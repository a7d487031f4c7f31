"""`trireme run-batch` neither mixes the work of two models nor loses any, whatever happens to its files."""

import json
import os
import shutil
import signal

import psutil
import pytest

import family_models
import lora_models
import tiny_models
from serving import ROOT, Command, wait_until

RECIPE = tiny_models.RECIPES["grouped"]
GREEDY = {"temperature": 0, "ignore_eos": True, "max_tokens": 3}
CHAT = GREEDY | {"messages": [{"role": "user", "content": "Hi"}]}


def prompts(count, **fields):
    return [GREEDY | {"custom_id": index, "prompt": f"Hello {index}"} | fields for index in range(count)]


class Batch:
    """A folder with a model, an input and an output, all named as a user in that folder would."""

    def __init__(self, folder):
        self.folder = folder
        self.model, self.input, self.output = folder / "model", folder / "in.jsonl", folder / "out.jsonl"
        tiny_models.write_model(self.model, RECIPE)

    def ask(self, requests):
        self.input.write_text("".join(json.dumps(request) + "\n" for request in requests))

    def start(self, *flags, model="model", source="in.jsonl", **settings):
        files = ["-i", source, "-o", "out.jsonl"]
        return Command(
            "run-batch", model, *files, "--device", "cpu", "--threads", 1, *flags, cwd=self.folder, **settings
        )

    def lines(self):
        return self.output.read_bytes().splitlines(keepends=True) if self.output.exists() else []

    def finish(self, *flags, **settings):
        self.start(*flags, **settings).result()
        return [json.loads(line) for line in self.lines()]

    def keep(self, count):
        self.output.write_bytes(b"".join(self.lines()[:count]))

    def refusal(self, *flags, **settings):
        before = self.lines()
        message = self.start(*flags, **settings).refusal()
        assert self.lines() == before
        return message


@pytest.fixture
def batch(tmp_path):
    return Batch(tmp_path)


def errors(results):
    return [result["error"] is not None for result in results]


def choices(results):
    return [result["response"]["body"]["choices"] for result in results]


def test_new_weights_in_the_same_folder_are_refused(batch):
    batch.ask(prompts(4))
    batch.finish()
    tensors = tiny_models.random_tensors(RECIPE.config)
    tensors["model.embed_tokens.weight"][100, 7] += 1
    tiny_models.write_model(batch.model, RECIPE, tensors)
    for count in 4, 2:
        batch.keep(count)
        assert "other weights" in batch.refusal()
    assert errors(batch.finish("--overwrite")) == [False] * 4


def test_what_changes_answers_is_compared(batch):
    batch.ask([CHAT, *prompts(2)])
    (batch.folder / "template").write_text("{{ messages[0].content }}")
    flags = ["--chat-template", "template", "--override-generation-config", '{"top_k": 5, "top_p": 0.5}']
    batch.finish(*flags)
    batch.keep(1)
    for more in [["-q", "int4"], ["--dtype", "float32"], ["--override-generation-config.top_k", 6]]:
        assert "other flags" in batch.refusal(*flags, *more)
    assert "other flags" in batch.refusal()
    for name, text, cause in [
        ("template", "{{ messages[0].content }}!", "other flags"),
        ("model/config.json", json.dumps(RECIPE.config | {"rms_norm_eps": 0.1}), "config"),
    ]:
        before = (batch.folder / name).read_text()
        (batch.folder / name).write_text(text)
        assert cause in batch.refusal(*flags)
        (batch.folder / name).write_text(before)

    # The same in other words, and what changes no answer.
    shutil.copytree(batch.model, batch.folder / "copy [1]")
    (batch.folder / "copy [1]/merges.txt").write_text("#version: 0.2\n")
    flags = [
        "--chat-template",
        batch.folder / "template",
        "--override-generation-config",
        '{"top_p":0.5,"top_k":5}',
    ]
    flags += ["-q", "none", "-tp", 2, "--max-num-seqs", 1]
    assert errors(batch.finish(*flags, model="copy [1]")) == [False] * 3


def test_a_context_that_changes_rope_s_factors_is_compared(batch):
    family_models.write_model(batch.folder / "phi", family_models.MODELS["phi4-mini"])
    batch.ask(prompts(1))
    batch.finish(model="phi")
    assert "--max-model-len" in batch.refusal("--max-model-len", 64, model="phi")


def test_the_model_may_be_spelt_otherwise(batch):
    batch.ask(prompts(3, model="model"))
    whole = batch.finish()
    for spelling in "model/", batch.model:
        batch.keep(1)
        assert choices(batch.finish(model=spelling)) == choices(whole)


@pytest.mark.parametrize("flags", [["--lora-modules", "tuned=adapters/tuned"], ["--lora-dir", "adapters"]])
def test_an_adapter_s_weights_are_compared(batch, flags):
    tensors = lora_models.random_tensors("plain")
    lora_models.write_adapter(batch.folder / "adapters/tuned", "plain", tensors=tensors)
    batch.ask([*prompts(1), *prompts(3, model="tuned")[1:]])
    batch.finish(*flags)
    lora_models.write_adapter(
        batch.folder / "adapters/tuned", "plain", tensors={k: -v for k, v in tensors.items()}
    )
    assert "adapter" in batch.refusal(*flags)
    batch.keep(1)  # the base model's reply
    assert errors(batch.finish(*flags)) == [False] * 3


def test_failed_lines_are_tried_again_in_their_place(batch):
    requests = prompts(6)
    requests[1] |= {"model": "tiny"}
    requests[2] |= {"prompt": [5] * 40}
    requests[3] |= {"top_p": 2}
    requests[4] |= {"max_tokens": None}  # it runs to the end of the context
    batch.ask(requests)
    assert errors(batch.finish("--max-model-len", 32)) == [False, True, True, True, False, False]
    batch.keep(5)
    batch.output.chmod(0o640)
    first = batch.lines()[0]

    requests[3] |= {"top_p": 1}
    batch.ask(requests)
    flags = ["--max-model-len", 64, "--served-model-name", "tiny"]
    results = batch.finish(*flags)
    assert batch.lines()[0] == first and batch.output.stat().st_mode & 0o777 == 0o640
    assert choices(results) == choices(batch.finish(*flags, "--overwrite"))
    assert sorted(os.listdir(batch.folder)) == ["in.jsonl", "model", "out.jsonl"]


def test_a_pipe_s_failed_lines_are_tried_again(batch):
    batch.ask([*prompts(1, model="tiny"), *prompts(3)[1:]])
    assert errors(batch.finish()) == [True, False, False]
    batch.keep(2)
    launcher = ["sh", "-c", 'cat in.jsonl | "$@"', "sh"]
    assert (
        errors(batch.finish("--served-model-name", "tiny", source="/dev/stdin", launcher=launcher))
        == [False] * 3
    )


def pause_after_a_line(run, path):
    """The run takes only 16 requests ahead of those written, so it is then far from the end of 1,000."""
    wait_until(lambda: path.exists() and b"\n" in path.read_bytes(), "a reply")
    process = psutil.Process(run.process.pid)
    process.suspend()
    wait_until(lambda: process.status() == psutil.STATUS_STOPPED, "the run to pause")
    assert path.read_bytes().count(b"\n") < 800
    return process


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_retry_keeps_what_it_has_mended(batch, number):
    batch.ask([*prompts(999, model="tiny"), prompts(1000)[-1]])
    batch.finish()
    last = batch.lines()[-1]
    draft = batch.folder / "out.jsonl.retry"
    with batch.start("--served-model-name", "tiny", "--max-num-seqs", 1) as run:
        process = pause_after_a_line(run, draft)
        mended = draft.read_bytes()
        process.send_signal(number)
        process.resume()
        assert run.wait() != 0
    assert len(batch.lines()) == 1000
    assert not any(errors(batch.finish("--served-model-name", "tiny")))
    assert batch.output.read_bytes().startswith(mended) and batch.lines()[-1] == last and not draft.exists()


HARM = {
    "in.jsonl was cut short": lambda batch: os.truncate(batch.input, 0),
    "in.jsonl was changed": lambda batch: batch.ask(prompts(1000, seed=1)),
    "out.jsonl was deleted": lambda batch: batch.output.unlink(),
    "out.jsonl was changed": lambda batch: os.truncate(batch.output, 0),
}


@pytest.mark.parametrize("cause", HARM)
def test_harm_to_a_file_during_the_run_fails_it(batch, cause):
    batch.ask(prompts(1000))
    with batch.start("--max-num-seqs", 1) as run:
        process = pause_after_a_line(run, batch.output)
        HARM[cause](batch)
        process.resume()
        assert cause in run.refusal()
    assert not any(errors(map(json.loads, batch.lines())))


def test_a_start_that_fails_overwrites_nothing(batch):
    batch.ask(prompts(2))
    batch.finish()
    before = batch.lines()
    assert batch.start("--overwrite", model="./modle").wait() == 1
    assert batch.lines() == before


def test_a_custom_id_must_be_unique(batch):
    batch.ask([*prompts(100), {"custom_id": 3, "body": GREEDY | {"prompt": "again"}}])
    assert "lines 4 and 101" in batch.refusal()
    assert not batch.output.exists()
    piped = batch.start(source="/dev/stdin", launcher=["sh", "-c", 'cat in.jsonl | "$@"', "sh"])
    assert "lines 4 and 101" in piped.refusal()


def test_a_limit_on_the_size_of_files_is_named(batch):
    batch.ask(prompts(100))
    limited = ["prlimit", "--fsize=20000"]
    assert "ulimit -f" in batch.start(launcher=limited).refusal()
    kept = batch.lines()
    assert kept and kept[-1].endswith(b"\n")
    run = batch.start("-tp", 2, launcher=limited)
    assert run.wait() == 1 and "ulimit -f" in run.log
    assert errors(batch.finish()) == [False] * 100 and batch.lines()[: len(kept)] == kept


@pytest.mark.parametrize("model", ["model", "./model/"])
def test_a_batch_that_version_0_1_0_began_is_finished(batch, model):
    """See tests/reference/make_released_batch.py."""
    shutil.copytree(ROOT / "tests/reference/golden/released_batch", batch.folder, dirs_exist_ok=True)
    before = batch.lines()
    results = batch.finish("--served-model-name", "tiny", model=model)
    assert [result["custom_id"] for result in results] == list("abbcdef") and not any(errors(results))
    assert [batch.lines()[place] for place in (0, 1, 2, 4)] == [before[place] for place in (0, 1, 2, 4)]
    assert "other flags" in batch.refusal("-q", "int4", model=model)
