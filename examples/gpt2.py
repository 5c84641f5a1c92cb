"""GPT-2 with every layer in tkdsl kernels, and a cache of keys and values.

pip install huggingface_hub safetensors tokenizers
python examples/gpt2.py "The meaning of life is" --tokens 40 [--backend cuda --dtype float16] [--model NAME]
"""

import argparse
import functools
import json
import sys
from pathlib import Path

import numpy as np

import tkdsl as tk

MODEL = "distilbert/distilgpt2"
GELU = functools.partial(tk.gelu, approximate="tanh")


@tk.kernel
def embed(tokens, start, words, positions):
    return words[tokens].astype(tk.float32) + positions[start + tk.arange(len(tokens))]


@tk.kernel
def layer_norm(x, weight, bias, eps):
    normal = (x - x.mean(-1, keepdims=True)) * tk.rsqrt(x.var(-1, keepdims=True) + eps)
    return (normal * weight + bias).astype(weight.dtype)


@tk.kernel
def linear(x, weight, bias=None, residual=None, *, activation=None):
    y = x @ weight.T if bias is None else x @ weight.T + bias
    y = y if activation is None else activation(y)
    return y.astype(x.dtype) if residual is None else y + residual  # which stays in float32


@tk.kernel
def remember(keys, values, qkv, start):
    for h, t in tk.grid(len(keys), tk.tiles(len(qkv))):
        keys[h, t + start, :] = qkv[t, 1, h, :]
        values[h, t + start, :] = qkv[t, 2, h, :]


@tk.kernel
def attend(q, keys, values, start):
    """Over the whole cache, so that no size changes from token to token. The mask shortens the loop."""
    visible = start + tk.arange(len(q))[:, None] >= tk.arange(keys.shape[1])
    scores = tk.where(visible, q.swapaxes(0, 1) @ keys.mT * q.shape[-1] ** -0.5, -tk.inf)
    return (tk.softmax(scores).astype(q.dtype) @ values).swapaxes(0, 1).astype(q.dtype)


@tk.kernel
def likeliest(logits):
    return logits.argmax(-1)


def fetch(name, file):
    """From a folder, or else from the Hugging Face hub."""
    from huggingface_hub import hf_hub_download

    return Path(name, file) if Path(name).is_dir() else Path(hf_hub_download(name, file))


class Gpt2:
    """`weights` are named as on the hub. One instance holds one sequence, of which it has read `length` tokens."""

    def __init__(self, config, weights, backend="cpu", dtype="float32"):
        self.config, self.length = config, 0
        self.run = functools.cache(lambda kernel: kernel.on(backend))
        self.run(embed)  # says so if there is no GPU
        self.xp = __import__("cupy") if backend == "cuda" else np
        self.weights = {}
        for name, array in weights.items():  # a single token reads a layer fastest with each output's weights in a row
            is_layer = array.ndim == 2 and ".c_" in name
            array = np.ascontiguousarray(array.T if is_layer else array, dtype)
            self.weights[name.removeprefix("transformer.")] = self.xp.asarray(array)
        heads = config["n_head"]
        shape = config["n_layer"], 2, heads, config["n_positions"], config["n_embd"] // heads
        self.cache = self.xp.zeros(shape, dtype)

    @classmethod
    def load(cls, name=MODEL, backend="cpu", dtype="float32"):
        from safetensors.numpy import load_file

        config = json.loads(fetch(name, "config.json").read_text())
        return cls(config, load_file(fetch(name, "model.safetensors")), backend, dtype)

    def norm(self, name, x):
        weight, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return self.run(layer_norm)(x, weight, bias, self.config["layer_norm_epsilon"])

    def linear(self, name, x, residual=None, **constants):
        return self.run(linear)(x, self.weights[f"{name}.weight"], self.weights[f"{name}.bias"], residual, **constants)

    def block(self, layer, x):
        name, (keys, values) = f"h.{layer}", self.cache[layer]
        qkv = self.linear(f"{name}.attn.c_attn", self.norm(f"{name}.ln_1", x)).reshape(len(x), 3, len(keys), -1)
        self.run(remember)(keys, values, qkv, self.length)
        mixed = self.run(attend)(qkv[:, 0], keys, values, self.length)
        x = self.linear(f"{name}.attn.c_proj", mixed.reshape(x.shape), x)
        hidden = self.linear(f"{name}.mlp.c_fc", self.norm(f"{name}.ln_2", x), activation=GELU)
        return self.linear(f"{name}.mlp.c_proj", hidden, x)

    def read(self, tokens, last_only=False):
        """Add `tokens` to the sequence, and give the logits of what follows each."""
        if not 0 < len(tokens) <= (room := self.config["n_positions"] - self.length):
            raise ValueError(f"cannot read {len(tokens)} tokens: give at least 1, and at most {room}")
        words = self.weights["wte.weight"]
        x = self.run(embed)(self.xp.asarray(tokens), self.length, words, self.weights["wpe.weight"])
        for layer in range(self.config["n_layer"]):
            x = self.block(layer, x)
        self.length += len(tokens)
        return self.run(linear)(self.norm("ln_f", x[-1:] if last_only else x), words)

    def generate(self, prompt, count):
        """Start a new sequence, and yield its likeliest next tokens."""
        self.length, tokens = 0, prompt
        for _ in range(count):
            tokens = self.run(likeliest)(self.read(tokens, last_only=True))
            yield int(tokens[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompt", nargs="?", default="The meaning of life is")
    parser.add_argument("--tokens", type=int, default=40, help="how many to generate")
    parser.add_argument("--model", default=MODEL, help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--dtype", default="float32", choices=["float32", "float16"], help="tensor cores need float16")
    options = parser.parse_args()
    try:
        from tokenizers import Tokenizer
        from tokenizers.decoders import DecodeStream

        model = Gpt2.load(options.model, options.backend, options.dtype)
        stream = DecodeStream(skip_special_tokens=False)
        tokenizer = Tokenizer.from_file(str(fetch(options.model, "tokenizer.json")))
        print(options.prompt, end="")
        for token in model.generate(tokenizer.encode(options.prompt).ids, options.tokens):
            print(stream.step(tokenizer, token) or "", end="", flush=True)
        print()
    except ModuleNotFoundError as error:
        sys.exit(f"error: {error}\nhint: pip install huggingface_hub safetensors tokenizers")
    except (tk.Error, OSError, ValueError) as error:
        sys.exit(f"\nerror: {error}")


if __name__ == "__main__":
    main()
