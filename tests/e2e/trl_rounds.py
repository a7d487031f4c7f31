"""Trains a LoRA adapter for three rounds on samples from Trireme, which TRL's asynchronous client drives.

PYTHONPATH=tests/reference python tests/e2e/trl_rounds.py [MODEL]

It needs torch, transformers, peft and trl beside the tests' own packages. It exits with 1 unless each sampled
token's logprob is within 0.001 of the trainer's own.
"""

import sys
import tempfile

import accelerate
import peft
import torch
import transformers
from trl.generation.async_vllm_client import AsyncVLLMClient

from serving import Server
from test_trl import ENVIRONMENT, FLAGS

TEMPERATURE = 0.8
TOLERANCE = 1e-3


def logprobs_of(model, prompt, tokens):
    logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
    return (logits / TEMPERATURE).log_softmax(-1)[range(len(tokens)), tokens]


def train(server, hub_id, scratch):
    """The reward is the number of different tokens. Yields each round's largest error."""
    client = AsyncVLLMClient(server.url)
    client.wait_for_server_ready()
    base = transformers.AutoModelForCausalLM.from_pretrained(hub_id, dtype=torch.float32)
    model = peft.get_peft_model(
        base, peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
    )
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], lr=2e-3)
    prompt = server.post("/tokenize", {"prompt": "The rowers of a trireme"})["tokens"]
    policy = server.name
    for version in range(4):
        fields = {"temperature": TEMPERATURE, "max_tokens": 24, "n": 4, "seed": version, "logprobs": 0}
        choices = server.complete(prompt, model=policy, **fields)
        own = torch.stack([logprobs_of(model, prompt, choice["token_ids"]) for choice in choices])
        served = torch.tensor([choice["logprobs"]["token_logprobs"] for choice in choices])
        with torch.no_grad(), model.disable_adapter():
            moved = (logprobs_of(model, prompt, choices[0]["token_ids"]) - own[0]).abs().max()
        error = (own - served).abs().max().item()
        print(f"{policy}: largest error {error:.1e}; training has moved a logprob by {moved:.2f}")
        yield error
        if version == 3:
            return
        rewards = torch.tensor([float(len(set(choice["token_ids"]))) for choice in choices])
        optimizer.zero_grad()
        (-(rewards - rewards.mean()) @ own.mean(1)).backward()
        optimizer.step()

        policy = f"policy-v{version + 1}"
        client.pause()
        model.save_pretrained(f"{scratch}/{policy}")
        client.load_lora_adapter(policy, f"{scratch}/{policy}")
        client.resume()


if __name__ == "__main__":
    accelerate.PartialState()  # the client logs through it
    name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    with tempfile.TemporaryDirectory() as folder, Server(name, *FLAGS, env=ENVIRONMENT) as running:
        errors = list(train(running, name, folder))
    sys.exit(max(errors) > TOLERANCE)
