"""A load that takes long."""

import contextlib
import json
import os
import pty
import re
import signal
import time

from serving import Command, wait_until
from tiny_models import llama_config


def test_a_slow_load_shows_its_time_left_and_outlasts_the_timeout(tmp_path):
    config = llama_config(2048, 16, 5632, 8000, num_hidden_layers=16, torch_dtype="bfloat16")
    (tmp_path / "config.json").write_text(json.dumps(config))
    screen, terminal = pty.openpty()
    os.set_blocking(screen, False)
    on_terminal = ["sh", "-c", f'exec "$@" 2>{os.ttyname(terminal)}', "sh"]
    options = ("--device", "cpu", "--port", 0, "--load-format", "dummy", "-q", "int4", "--group-timeout", 3)
    shown = bytearray()

    def shows(pattern):
        with contextlib.suppress(BlockingIOError):
            shown.extend(os.read(screen, 1 << 16))
        assert b"ERROR" not in shown, shown.decode()
        return re.search(pattern, shown)

    with Command("serve", tmp_path, *options, launcher=on_terminal) as run:
        wait_until(lambda: shows(rb"shard 0 is reading its weights, \d+%, \d+:\d\d left"), "the time left")
        (shard,) = [each for each in run.processes() if each.cmdline()[1:2] == ["shard"]]
        for _ in range(7):
            shard.send_signal(signal.SIGSTOP)
            time.sleep(0.5)
            assert not shows(b"listening")
            shard.send_signal(signal.SIGCONT)
            time.sleep(0.05)
        wait_until(lambda: shows(b"listening"), "the server to listen")
    os.close(screen)
    os.close(terminal)
