"""Codex edits a file through a model that follows a script.

Both run in a network namespace with only loopback, where the test runs this file as a program.
"""

import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

import scripted_agent
from serving import DEADLINE_SECONDS, Server

PATCH = "*** Begin Patch\n*** Update File: ship.txt\n@@\n-two banks\n+three banks\n*** End Patch"
SCRIPTS = {
    "1": [
        "<think>\nUse a shell.\n</think>\n\n"
        + scripted_agent.call("exec_command", cmd="sed -i s/two/three/ ship.txt")
    ],
    "2": scripted_agent.SCRIPTS["2"],
    "3": ["I will patch it.\n" + scripted_agent.call("apply_patch", input=PATCH)],
}
# The lines that docs/agents.md gives.
CONFIG = """
model = "{model}"
model_provider = "trireme"
model_context_window = 65536

[model_providers.trireme]
name = "Trireme"
base_url = "{url}/v1"
env_key = "TRIREME_API_KEY"
"""
# Codex offers its custom tool for patches only to the models that it knows.
SESSIONS = {"local": "1", "gpt-5.1-codex": "3"}


def run_sessions(folder):
    (folder / "model").mkdir()
    model = scripted_agent.write_model(folder / "model", SCRIPTS, context=65536)
    with Server(model, "--served-model-name", *SESSIONS, "--api-key", "oar", key="oar") as server:
        for name, cue in SESSIONS.items():
            home, work = folder / f"home-{cue}", folder / f"work-{cue}"
            home.mkdir()
            work.mkdir()
            (home / "config.toml").write_text(CONFIG.format(model=name, url=server.url))
            (work / "ship.txt").write_text("two banks\n")
            session = subprocess.run(
                [
                    "codex",
                    "exec",
                    "--skip-git-repo-check",
                    "--sandbox",
                    "workspace-write",
                    f"Fix the ship. {cue}",
                ],
                env={"PATH": os.environ["PATH"], "HOME": home, "CODEX_HOME": home, "TRIREME_API_KEY": "oar"},
                cwd=work,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=DEADLINE_SECONDS,
                check=False,
            )
            print(session.stderr, server.log[-1500:])
            assert (session.returncode, session.stdout.strip()) == (0, scripted_agent.ANSWER)
            assert (work / "ship.txt").read_text() == "three banks\n"


@pytest.mark.long
def test_codex_edits_a_file(tmp_path):
    isolated = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not shutil.which("codex") or subprocess.run([*isolated, "true"], check=False).returncode != 0:
        reason = "Codex is NOT tested: it needs `codex` on PATH, and the right to make a network namespace"
        warnings.warn(reason, stacklevel=1)
        pytest.skip(reason)
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([*isolated, sys.executable, __file__, tmp_path], env=variables, check=True)


if __name__ == "__main__":
    run_sessions(Path(sys.argv[1]))
