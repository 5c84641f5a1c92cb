"""examples/gpt2.py and the torch.compile back end, against `transformers` on distilgpt2."""

import sys

import gpt2
import numpy as np
import pytest
import torch
from support import require
from torch.testing import assert_close

from tkdsl.backends.cpu.backend import Cpu

PROMPT = [464, 3616, 286, 1204, 318]  # The meaning of life is


@pytest.fixture(scope="module")
def theirs():
    return require("transformers").GPT2LMHeadModel.from_pretrained(gpt2.MODEL).eval().requires_grad_(False)


@pytest.fixture(scope="module")
def ours():
    require("safetensors")
    return gpt2.Gpt2.load()


def test_two_hundred_greedy_tokens_and_their_logits(ours, theirs, monkeypatch):
    generated = ours.generate(PROMPT, 200)
    tokens = PROMPT + [next(generated) for _ in range(3)]
    with monkeypatch.context() as patch:
        patch.setattr(Cpu, "build", None)
        tokens += generated
    logits = theirs(torch.tensor([tokens[:-1]])).logits[0]
    assert tokens[len(PROMPT) :] == logits.argmax(-1)[len(PROMPT) - 1 :].tolist()
    ours.length = 0
    pieces = [ours.read(np.array(piece)) for piece in (PROMPT, tokens[5:6], tokens[6:14])]
    assert_close(torch.from_numpy(np.concatenate(pieces)), logits[:14], rtol=0, atol=1e-3)


def test_a_sequence_cannot_outgrow_the_cache(ours):
    with pytest.raises(ValueError, match="cannot read 1025 tokens"):
        ours.read([0] * 1025)


@pytest.mark.thorough
def test_a_block_runs_on_the_simulator(theirs):
    require("cupy")
    weights = {name: x.numpy() for name, x in theirs.state_dict().items() if ".h.0." in name}
    simulated = gpt2.Gpt2(theirs.config.to_dict() | {"n_layer": 1, "n_positions": 64}, weights, "sim", "float16")
    before, after = (x[0] for x in theirs(torch.tensor([PROMPT]), output_hidden_states=True).hidden_states[:2])
    found = torch.from_numpy(simulated.block(0, before.numpy()))
    assert_close(found, after, rtol=4e-3, atol=4e-3 * after.std().item())  # a few float16 roundings


@pytest.mark.thorough
def test_the_torch_compile_back_end_gives_eagers_logits(theirs):
    reports, tokens = [], torch.tensor([PROMPT, PROMPT[::-1]])
    compiled = torch.compile(theirs, backend="tkdsl", options={"report": reports.append})
    assert_close(compiled(tokens, use_cache=False).logits, theirs(tokens).logits, rtol=0, atol=1e-3)
    kernels = [kernel for report in reports for kernel in report.kernels]
    assert sum(kernel.ops.count("aten.bmm") == 2 for kernel in kernels) == 6
    assert not any(kernel.failure for kernel in kernels)


@pytest.mark.thorough
def test_the_script_continues_a_prompt(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["gpt2.py", "--tokens", "4"])
    gpt2.main()
    assert capsys.readouterr().out == "The meaning of life is to be understood as\n"
