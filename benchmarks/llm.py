"""`generate()` of a language model on the host, with its `forward` compiled by tkdsl, beside eager and Inductor.

Each back end must give eager's tokens. A token's time is that of a long generation less that of a short one, with
`generate`'s own work included. tkdsl's first call starts from an empty cache, and Inductor's from whatever it has kept.
Inductor's time is the better of two: with its defaults, and with frozen weights and autotuning.
"""

import argparse
import functools
import os
import sys
import tempfile
import time

import conditions
import timing
import torch
import torch._inductor.config
import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Explain in a few sentences why the sky is blue."
FEW_TOKENS = 4
TARGETS = {"eager": 1.5, "inductor": 1.1}  # of tkdsl's speed over each, with the default cache
SETTLING = 0.05  # seconds


def load(options):
    """With `--layers`, only the first few."""
    layers = {"num_hidden_layers": options.layers} if options.layers else {}
    dtype = getattr(torch, options.dtype)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype, **layers).eval()
    chat, tokenizer = [{"role": "user", "content": PROMPT}], transformers.AutoTokenizer.from_pretrained(options.model)
    return model, tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")


class Rival:
    """Dynamo keeps each one's graphs apart, since their `forward`s differ in their back end or its options."""

    def __init__(self, model, prompt, cache, backend, settings):
        self.model, self.prompt, self.cache, self.settings = model, prompt, cache, settings
        self.forward = type(model).forward.__get__(model)
        if backend != "eager":
            self.forward = torch.compile(self.forward, backend=backend, options=settings or None)

    def generate(self, tokens, most):
        """Stops after `tokens`. A static cache has room for `most`, so that its shape stays the same."""
        self.model.forward, length = self.forward, self.prompt["input_ids"].shape[1] + tokens
        stop = [lambda ids, scores: torch.tensor([ids.shape[1] >= length])]
        lengths = {"max_new_tokens": most, "min_new_tokens": most, "stopping_criteria": stop}
        return self.model.generate(**self.prompt, **lengths, do_sample=False, cache_implementation=self.cache)

    def first_call(self, tokens, clock):
        torch._dynamo.pgo.reset_code_state()  # or it would take for dynamic every size that varied for a rival
        start = clock()
        with torch._inductor.config.patch(self.settings):
            return self.generate(tokens, tokens), clock() - start


def compare(model, prompt, cache, options):
    torch.compiler.reset()
    settings = {name: conditions.INDUCTOR_OPTIONS.values() if name == "inductor" else [{}] for name in options.backends}
    rivals = [("eager", {})] + [(name, own) for name in settings for own in settings[name]]
    runs, first, expected, same = {}, {}, None, {}
    for i, (name, own) in enumerate(rivals):
        rival = Rival(model, prompt, cache, name, own)
        try:
            tokens, seconds = rival.first_call(options.tokens, time.process_time if options.busy else time.perf_counter)
        except torch._dynamo.exc.BackendCompilerFailed as error:
            if not own:
                raise
            print(f"Inductor fails with {own}: {error}", file=sys.stderr)
            continue
        expected = tokens if expected is None else expected
        first.setdefault(name, seconds)
        same[name] = same.get(name, True) and tokens.equal(expected)
        for count in (FEW_TOKENS, options.tokens):
            runs[name, i, count] = functools.partial(rival.generate, count, options.tokens)
    times, each = timing.best_times(runs, options, 0 if options.busy else SETTLING), {}
    for name, i in dict.fromkeys(key[:2] for key in runs):
        seconds = (times[name, i, options.tokens] - times[name, i, FEW_TOKENS]) / (options.tokens - FEW_TOKENS)
        each[name] = min(each.get(name, seconds), seconds)
    for name, seconds in each.items():
        ratio = f"{seconds / each['tkdsl']:.2f}" if "tkdsl" in each else "-"
        cells = cache or "default", name, f"{seconds * 1e3:.1f} ms", ratio, f"{first[name]:.1f} s", same[name]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
    return all(same.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--layers", type=int, help="keep only so many, for a quick look")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--tokens", type=int, default=36)
    parser.add_argument("--caches", nargs="+", default=["default", "static"], choices=["default", "static"])
    parser.add_argument("--backends", nargs="+", default=["tkdsl", "inductor"], help="`aot_eager` shows torch's share")
    timing.add_options(parser)
    options = parser.parse_args()
    if options.tokens <= FEW_TOKENS:
        parser.error(f"--tokens must be over {FEW_TOKENS}")
    timing.set_conditions(options, "transformers")
    transformers.logging.set_verbosity_error()
    torch._dynamo.config.recompile_limit = 64  # The rivals share one function.
    model, prompt = load(options)
    print("| Cache | Back end | Each token | Over tkdsl's | First call | Eager's tokens |\n|---|---|---|---|---|---|")
    agree = []
    for cache in options.caches:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["TKDSL_CACHE_DIR"] = folder
            agree.append(compare(model, prompt, None if cache == "default" else cache, options))
    print(f"\nThe targets are {' and '.join(f'{ratio} over {name}' for name, ratio in TARGETS.items())}, and 20 s.")
    if not all(agree) and options.dtype == "float32":  # In bfloat16, rounding decides between likely tokens.
        raise SystemExit("error: a back end gave other tokens than eager")


if __name__ == "__main__":
    main()
