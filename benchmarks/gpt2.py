"""examples/gpt2.py on the `cpu` back end, beside `transformers`: reading a prompt, and generating after it."""

import argparse
import runpy
import sys
from pathlib import Path

import numpy as np
import timing
import torch
from transformers import AutoModelForCausalLM

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "gpt2.py"))
PROMPT, STEPS = 512, 16
TOLERANCE = 1e-3


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    timing.add_options(parser)
    options = parser.parse_args()
    timing.use_threads(options)
    ours, theirs = EXAMPLE["Gpt2"].load(), AutoModelForCausalLM.from_pretrained(EXAMPLE["MODEL"]).eval()
    prompt = np.random.default_rng(0).integers(ours.config["vocab_size"], size=PROMPT)
    batch = torch.from_numpy(prompt)[None]

    def read(last_only):
        ours.length = 0
        return ours.read(prompt, last_only)

    def our_steps():
        ours.length, tokens = PROMPT, prompt[:1]
        for _ in range(STEPS):
            tokens = EXAMPLE["likeliest"](ours.read(tokens))

    def their_steps():
        tokens = batch[:, :1]
        for _ in range(STEPS):
            tokens = theirs(tokens, expected.past_key_values).logits.argmax(-1)
        expected.past_key_values.crop(-STEPS)

    # Threads race in MKL 2024.2's first call of tanh, and one may get a coarse kernel. That moves logits by 5e-3.
    theirs(batch)
    expected = theirs(batch, use_cache=True)
    error = np.abs(read(False) - expected.logits[0].numpy()).max()
    rows = {
        f"{PROMPT}-token prompt, all logits": (lambda: read(False), lambda: theirs(batch), 1),
        f"{PROMPT}-token prompt, last logits": (lambda: read(True), lambda: theirs(batch, logits_to_keep=1), 1),
        "Each token after it": (our_steps, their_steps, STEPS),
    }
    print("| distilgpt2 | tkdsl | transformers | Ratio |\n|---|---|---|---|")
    for name, (*runs, count) in rows.items():
        a, b = (seconds / count * 1e3 for seconds in timing.best_times(dict(enumerate(runs)), options).values())
        print(f"| {name} | {a:.1f} ms | {b:.1f} ms | {b / a:.2f} |", flush=True)
    print(f"\nThe logits differ by at most {error:.1e}.")
    if not error <= TOLERANCE:
        sys.exit(f"error: that is more than {TOLERANCE:.0e}")


if __name__ == "__main__":
    main()
