"""Fuzz the simulator's PTX parser and decoders, and run what they accept: only `tk.Error` may come out.

python tests/sim/fuzz_ptx.py -max_total_time=600
"""

import contextlib
import io
import re
import sys
import tempfile
from pathlib import Path
from random import Random

import atheris
import numpy as np

PARSER = ("syntax", "literals", "symbols", "operands", "opcodes", "program", "sources")
with atheris.instrument_imports(include=[f"tkdsl.backends.sim.{module}" for module in PARSER]):
    from tkdsl.backends import sim
    from tkdsl.errors import Error

FRAME, *BODIES = Path(__file__).with_name("fuzz_seeds.ptx").read_text().split("\n//body\n")
SEEDS = [FRAME.replace("//body", body) for body in BODIES]
TOKEN = re.compile(r"[\w%$]+|\s+|.", re.S)
WORDS = sorted(
    {*TOKEN.findall("".join(SEEDS)), "", "-1", "3", "4294967296", "9" * 30, "9" * 5000, "1e999", "٣", "{" * 999}
)


def mutate(data, max_size, seed):
    """Mostly by whole tokens, since a changed byte seldom gets past the first pattern."""
    random = Random(seed)
    if random.random() < 0.2:
        return atheris.Mutate(data, max_size)
    tokens = TOKEN.findall(data.decode(errors="replace")) or [""]
    start = max(random.randrange(len(tokens)) for _ in range(2))
    tokens[start : start + random.choice((0, 1, 1, 1, 2, 5))] = random.choices(WORDS, k=random.choice((0, 1, 1, 1)))
    return "".join(tokens).encode()[:max_size]


def check(data):
    with contextlib.suppress(Error), contextlib.redirect_stdout(io.StringIO()):
        args = [np.zeros(256, "i4")]
        repr(sim.launch(data.decode(errors="replace"), "k", (1,), (128,), args, 4096, max_steps=2000).main_loops)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus:
        for number, text in enumerate(SEEDS):
            Path(corpus, str(number)).write_text(text)
        options = ["-max_len=10000", "-timeout=30", f"-artifact_prefix={tempfile.gettempdir()}/", *sys.argv[1:]]
        atheris.Setup([sys.argv[0], *options, corpus], check, custom_mutator=mutate)
        atheris.Fuzz()
