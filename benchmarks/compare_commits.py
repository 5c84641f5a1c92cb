"""Checks that a refactoring changes nothing: every example's machine code on every target, and its CPU results.

    python benchmarks/compare_commits.py OLD [NEW] [-e matmul 'attention*'] [-t sm_90a cpu]

NEW defaults to the working tree. What each tree builds is cached, and a GPU kernel is assembled only if its CUDA C
differs. That first comparison runs without NVRTC, so use `--assemble` after changing how spills steer the scheduler.
"""

import argparse
import fnmatch
import hashlib
import importlib
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import platformdirs

ROOT = Path(__file__).resolve().parents[1]
SOURCES = ("tkdsl", "lowering", "backends", "examples")
TARGETS = ("sm_80", "sm_86", "sm_89", "sm_90a", "sm_100", "sm_120", "cpu")
CPU_SIZES = {"B": 2, "H": 3}  # other named sizes are LENGTH, and long fixed ones are HEAD
LENGTH, HEAD = 275, 64


def git(*arguments, **environment):
    return subprocess.check_output(["git", *arguments], cwd=ROOT, env=os.environ | environment)


def digest(content):
    return hashlib.sha256(content).hexdigest()[:16]


def export(commit, cache):
    """A folder with the sources of `commit`, or of the working tree. Commits with equal sources share one."""
    if commit is None:
        with tempfile.TemporaryDirectory() as scratch:
            git("add", *SOURCES, GIT_INDEX_FILE=f"{scratch}/index")
            commit = git("write-tree", GIT_INDEX_FILE=f"{scratch}/index").decode().strip()
    tree = cache / digest(git("ls-tree", commit, *SOURCES))
    if not tree.exists():
        cache.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=cache))
        subprocess.run(["tar", "-x", "-C", draft], input=git("archive", commit, *SOURCES), check=True)
        draft.rename(tree)
    return tree


def output_of(tree, example, target, form, schedule):
    pinned = f".{digest(schedule.encode())}" if schedule else ""
    return tree / "built" / f"{example}.{target}{pinned}.{form}"


def differing(trees, cases, form, schedule):
    """The cases whose `form` differs between the trees. Each tree builds what it lacks, in a process of its own."""
    for tree in trees:
        if missing := [case for case in cases if not output_of(tree, *case, form, schedule).exists()]:
            environment = os.environ | {"PYTHONPATH": f"{tree}{os.pathsep}{tree / 'examples'}"}
            job = json.dumps([str(tree), missing, form, schedule])
            subprocess.run(
                [sys.executable, "-P", "-W", "ignore", __file__, "--build", job], env=environment, check=True
            )
    return [case for case in cases if len({output_of(tree, *case, form, schedule).read_text() for tree in trees}) > 1]


def build(tree, cases, form, schedule):
    if form == "cu":
        sys.modules["cupy"] = None  # without NVRTC, the scheduler's first choice stands
    import tkdsl as tk

    for example, target in cases:
        module, texts = importlib.import_module(example), []
        kernel = getattr(module, example)
        switches = [
            name for name, default in (kernel.__wrapped__.__kwdefaults__ or {}).items() if type(default) is bool
        ]
        for constants in ({}, *({name: not kernel.__wrapped__.__kwdefaults__[name]} for name in switches)):
            try:
                if target == "cpu":
                    texts.append(run_on_cpu(module, kernel, constants))
                else:
                    built = kernel.compile(arch=target, constants=constants, schedule=json.loads(schedule or "null"))
                    texts.append(built.source if form == "cu" else machine_code(built))
            except tk.Error as error:
                print(f"{example} on {target} is refused in {tree}: {error.message}", file=sys.stderr)
                texts.append(error.message)
        path = output_of(Path(tree), example, target, form, schedule)
        path.parent.mkdir(exist_ok=True)
        path.write_text("\n".join(texts).replace(tree, ""))


def machine_code(built):
    """The instructions, without the tables of line numbers."""
    return "\n".join(re.findall(r"^\s*/\*[0-9a-f]{4,}\*/\s*(.*;)", built.sass, re.MULTILINE))


def run_on_cpu(module, kernel, constants):
    """Digests of the results, and of the object files that the call leaves in an empty cache."""
    import demo

    from tkdsl.runtime.signature import parse_signature

    def array(entry):
        shape = [CPU_SIZES.get(n, LENGTH) if isinstance(n, str) else min(n, HEAD) for n in entry.shape]
        if entry.dtype.is_float:
            return draw.normal(*shape, dtype=entry.dtype.dtype)
        return draw.integers(1, HEAD, *shape, dtype=entry.dtype.dtype)

    draw = demo.Draw()
    arrays = module.inputs(draw) if hasattr(module, "inputs") else map(array, parse_signature(kernel.example).entries)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TKDSL_CACHE_DIR"] = folder
        results = kernel.on("cpu")(*arrays, **constants)
        results = tuple(arrays[0]) if results is None else results  # It updates a list.
        objects = [entry.read_bytes()[32:].partition(b"\n")[2] for entry in Path(folder).glob("*.cpu")]
    lines = [f"result {digest(result.tobytes())}" for result in (results if isinstance(results, tuple) else [results])]
    return "\n".join(lines + sorted(f"object file {digest(code)}" for code in objects))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("old")
    parser.add_argument("new", nargs="?")
    parser.add_argument("-e", "--examples", nargs="+", default=["*"], help="names, or patterns of names")
    parser.add_argument("-t", "--targets", nargs="+", default=TARGETS, choices=TARGETS)
    parser.add_argument("--schedule", help="pins for the GPU targets, as JSON")
    parser.add_argument("--assemble", action="store_true", help="assemble even where the CUDA C is the same")
    parser.add_argument("--cache", type=Path, default=platformdirs.user_cache_path("tkdsl-commits"))
    options = parser.parse_args()

    trees = [export(commit, options.cache.resolve()) for commit in (options.old, options.new)]
    signed = (
        {file.stem for file in tree.glob("examples/*.py") if re.search(r"@tk.kernel\(\s*example=", file.read_text())}
        for tree in trees
    )
    names = sorted(set.intersection(*signed))
    for pattern in options.examples:
        if not fnmatch.filter(names, pattern):
            parser.error(f"no example with a signature matches {pattern!r}")
    chosen = [name for name in names if any(fnmatch.fnmatch(name, pattern) for pattern in options.examples)]
    on_cpu = [(name, "cpu") for name in chosen if "cpu" in options.targets]
    on_gpu = [(name, target) for name in chosen for target in options.targets if target != "cpu"]

    reworded = on_gpu if options.assemble else differing(trees, on_gpu, "cu", options.schedule)
    changed = [(*case, "sass") for case in differing(trees, reworded, "sass", options.schedule)]
    changed += [(*case, "txt") for case in differing(trees, on_cpu, "txt", options.schedule)]
    for case in changed:
        print("differs: diff", *(output_of(tree, *case, options.schedule) for tree in trees))
    print(f"{len(on_gpu) + len(on_cpu)} compared, {len(reworded)} assembled, {len(changed)} differ")
    return bool(changed)


if __name__ == "__main__":
    sys.exit(build(*json.loads(sys.argv[2])) if sys.argv[1:2] == ["--build"] else main())
