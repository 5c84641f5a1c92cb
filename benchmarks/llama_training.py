"""One training step of a small Llama on the host: forward, backward, gradient clipping and AdamW. Needs `transformers`.

Both back ends compile the model and the update. Inductor is also timed with torch's fused AdamW, and its better time
counts. Each rival first trains for a few steps, whose losses must be eager's.
"""

import argparse
import functools
import time

import timing
import torch
import transformers

TARGET = 1.1  # times Inductor's speed
CHECKED_STEPS = 8


def llama(layers=4, width=256, heads=4, words=4096):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_attention_heads=heads,
        num_key_value_heads=heads // 2,
        vocab_size=words,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config).train()


def batches(words, rows=4, tokens=256):
    """Each row counts up in threes, which a model can learn."""
    generator = torch.Generator().manual_seed(0)
    while True:
        yield (torch.randint(words, (rows, 1), generator=generator) + 3 * torch.arange(tokens)) % words


def trainer(model, data, backend=None, rate=1e-3, is_fused=False, **options):
    """A function that takes one step, and gives its loss."""
    kind = {"fused": True} if is_fused else {"foreach": True}
    optimizer = torch.optim.AdamW(model.parameters(), rate, weight_decay=0.1, **kind)
    parameters = list(model.parameters())

    def loss_of(tokens):
        return model(tokens, labels=tokens).loss

    def update():
        torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.step()

    if backend:
        compiled = functools.partial(torch.compile, backend=backend, dynamic=False, **options)
        loss_of, update = compiled(loss_of), update if is_fused else compiled(update)

    def step():
        loss = loss_of(next(data))
        loss.backward()
        update()
        optimizer.zero_grad()
        return loss.item()

    return step


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backends", nargs="+", default=["tkdsl", "inductor"])
    timing.add_options(parser, seconds=10.0)
    options = parser.parse_args()
    timing.set_conditions(options, "transformers")
    rivals = [(backend, False) for backend in (None, *options.backends)]
    if "inductor" in options.backends:
        rivals.append(("inductor", True))
    steps, first, curves = {}, {}, []
    for backend, is_fused in rivals:
        model = llama()
        step = steps[backend, is_fused] = trainer(model, batches(model.config.vocab_size), backend, is_fused=is_fused)
        start, losses = time.perf_counter(), [step()]
        first.setdefault(backend, time.perf_counter() - start)
        curves.append(losses + [step() for _ in range(CHECKED_STEPS - 1)])
        torch.testing.assert_close(curves[-1], curves[0], rtol=1e-4, atol=0)
    times = timing.best_times(steps, options, settling=0 if options.busy else 0.05)
    best = {name: min(taken for (backend, _), taken in times.items() if backend == name) for name in first}
    print("| Back end | A step | Over eager | The first step |\n|---|---|---|---|")
    for name, taken in best.items():
        print(f"| {name or 'eager'} | {taken * 1e3:.1f} ms | {best[None] / taken:.2f} | {first[name]:.1f} s |")
    if {"tkdsl", "inductor"} <= best.keys():
        ratio = best["inductor"] / best["tkdsl"]
        verdict = "met" if ratio >= TARGET else "missed"
        print(f"\ntkdsl's speed over Inductor's: {ratio:.2f}. The target of {TARGET} is {verdict}.")


if __name__ == "__main__":
    main()
