"""The order of the visit, its deadlines and its one file. This process never launches a kernel: its workers do."""

import importlib.util
import itertools
import json
import os
import tempfile
import threading
import time
from functools import partial
from pathlib import Path
from unittest import mock

from benchmarks.gpu_suite import devices, ladder, measuring, microbenchmarks, sanitizer, summary
from benchmarks.gpu_suite.entries import OURS, our_entries, peer_entries
from benchmarks.gpu_suite.isolation import BUILD_SECONDS, TASK_SECONDS, Pool, Worker
from benchmarks.gpu_suite.models import MODELS
from benchmarks.gpu_suite.workloads import WORKLOADS
from tkdsl.cli.output import write_output
from tkdsl.errors import BackendError
from tkdsl.runtime.backends import obstacle

RUNG_NAMES = {f"ladder {rung}": rung for rung in ladder.RUNGS}
NAMES = [*RUNG_NAMES, *WORKLOADS, *MODELS, "constants", "sanitizer"]
OPTIONAL = {name for name, workload in WORKLOADS.items() if not workload.by_default}
# When each part must end, as a share of the time allowed. What one leaves over goes to the next.
ENDS = {
    "cuda": {"ladder": 0.2, "checking": 0.52, "recompiling": 0.58, "timing": 0.85, "constants": 0.9, "all": 1},
    "sim": {"ladder": 0.5, "checking": 0.9, "recompiling": 0.92, "timing": 0.95, "constants": 1, "all": 1},
}
WORKER_BYTES = 4 << 30  # of GPU memory, on average


def visit(options):
    """Gives the exit status."""
    backend = "sim" if options.rehearse else "cuda"
    if error := obstacle(backend):
        error.hint = error.hint if options.rehearse else f"{error.hint}; `--rehearse` runs this benchmark without a GPU"
        raise error
    if not importlib.util.find_spec("torch"):
        raise BackendError("the benchmark needs torch, for its references and its peers", hint="pip install torch")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        # With an empty cache, no schedule that was tuned earlier stands in for the scheduler's choice.
        settings = {"TKDSL_CACHE_DIR": cache, "TRITON_INTERPRET": str(int(options.rehearse))}
        # A killed worker leaves semaphores behind, and the warning about them would follow the table.
        settings["PYTHONWARNINGS"] = "ignore::UserWarning:multiprocessing.resource_tracker"
        if options.workers > 1:
            settings |= dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
        with mock.patch.dict(os.environ, settings, TORCHINDUCTOR_COMPILE_THREADS="1"):
            report = _Visit(options, backend).run()
    print(f"\n{summary.table(report)}\nwrote {options.output}")
    return int(bool(summary.faults(report)))


def _set_aside(path):
    """Figures from a GPU are hard to come by, so neither a second try nor a rehearsal replaces them."""
    try:
        is_measured = path.is_file() and not json.loads(path.read_bytes())["rehearsal"]
    except (OSError, ValueError, LookupError, TypeError):
        return
    if is_measured:
        names = (path.with_stem(f"{path.stem}.{number}") for number in itertools.count(1))
        kept = next(name for name in names if not name.exists())
        write_output(str(kept), path.read_bytes())
        print(f"kept the earlier results as {kept}", flush=True)


class _Visit:
    def __init__(self, options, backend):
        self.options, self.backend, self.start, self.lock = options, backend, time.monotonic(), threading.Lock()
        self.report = {"rehearsal": options.rehearse, "ladder": [], "results": [], "constants": [], "sanitizer": []}
        self.checked = {}  # the entries to time, with their records
        self.compiled_by = {}  # for each of them, a worker and the process that it had at the time
        _set_aside(Path(options.output))
        self.save()  # so that a path that cannot be written stops the visit at once

    def run(self):
        names, report = self.options.names, self.report
        with Worker(self.options.seconds) as worker:
            described = worker.run(BUILD_SECONDS[self.backend], devices.describe, self.backend)
        report |= described.value or {"problem": described.problem}
        with Pool(max(1, min(self.options.workers, report.get("free_bytes", 1 << 62) // WORKER_BYTES))) as pool:
            pool.allow_until(self.deadline("ladder" if set(names) - set(RUNG_NAMES) else "all"))
            rungs = [self.add("ladder", rung=RUNG_NAMES[name]) for name in names if name in RUNG_NAMES]
            pool.run([partial(self.climb, record) for record in rungs])
            pool.allow_until(self.deadline("checking"))
            pool.run(self.checking_jobs([name for name in names if name in WORKLOADS or name in MODELS]))
            pool.allow_until(self.deadline("timing"))
            pool.run(self.recompiling_jobs())
            self.time_all()
            pool.allow_until(self.deadline("constants"))
            if "constants" in names:
                self.measure_constants(next((w for w in pool.workers if w.process), pool.workers[0]))
            pool.stop()
            if "sanitizer" in names:
                pool.run([partial(self.sanitize, p, tool) for tool in sanitizer.TOOLS for p in sanitizer.PROGRAMS])
        report["seconds"] = time.monotonic() - self.start
        self.save()
        return report

    def deadline(self, part):
        return self.start + ENDS[self.backend][part] * self.options.seconds

    def add(self, section, **identity):
        """A record that says so if its task is never reached."""
        with self.lock:
            self.report[section].append(record := identity | {"status": "not reached"})
        return record

    def update(self, record, fields, quietly=False):
        with self.lock:
            record |= fields
            if not quietly or record["status"] != "ok":
                print(f"{time.monotonic() - self.start:4.0f} s  {summary.line(record)}", flush=True)
        self.save()

    def save(self):
        with self.lock:
            write_output(self.options.output, json.dumps(self.report, indent=1))

    def run_steps(self, worker, record, subject, *steps):
        """Each step is a task and its time limits. They run for as long as all goes well."""
        fields = {}
        for task, limits in steps:
            fields |= worker.run(limits[self.backend], task, self.backend, subject).as_record()
            if fields["status"] == "hung" and limits is BUILD_SECONDS:
                fields["status"] = "too slow"  # no kernel of ours was running
            if fields["status"] != "ok":
                break
        self.update(record, fields)
        return fields["status"] == "ok"

    def climb(self, record, worker):
        steps = [(ladder.build, BUILD_SECONDS), (ladder.check, TASK_SECONDS)]
        self.run_steps(worker, record, record["rung"], *steps, (ladder.compare_with_simulator, BUILD_SECONDS))

    def checking_jobs(self, names):
        """Ours come first and Inductor last, so that what is slowest to compile goes without if time runs out."""
        others = sorted(
            (entries for name in names for entries in peer_entries(name)),
            key=lambda entries: entries[0].implementation.startswith("Inductor"),
        )
        groups = [*map(our_entries, names), *others]
        return [partial(self.check, {e: self.add("results", **e._asdict()) for e in entries}) for entries in groups]

    def check(self, records, worker):
        """The entries of one job share their inputs and references."""
        for entry, record in records.items():
            steps = (measuring.build, BUILD_SECONDS), (measuring.check, TASK_SECONDS)
            if self.run_steps(worker, record, entry, *steps):
                self.checked[entry], self.compiled_by[entry] = record, (worker, worker.process)
            elif entry.implementation == OURS:
                break  # its runners-up would most likely fail in the same way, and as slowly
        self.release(worker)

    def release(self, worker):
        if worker.process:
            worker.run(TASK_SECONDS[self.backend], measuring.release)

    def in_timing_order(self):
        """All of ours come first."""
        order = [*WORKLOADS, *MODELS]
        return sorted(self.checked, key=lambda e: (e.implementation != OURS, order.index(e.workload), *e[1:]))

    def time_limit(self, entry):
        return TASK_SECONDS[self.backend] * (3 if entry.peer else 1)  # a new worker compiles a peer again

    def recompiling_jobs(self):
        """A failure ends a worker's process, and the checks' deadline ends all that are busy. What they had compiled
        is compiled again on all cores, since timing would do it on one."""
        lost = {}
        for entry in self.in_timing_order():
            worker, process = self.compiled_by[entry]
            if worker.process is not process:
                lost.setdefault(entry.workload, []).append(entry)
        return [partial(self.recompile, entries) for entries in lost.values()]

    def recompile(self, entries, worker):
        """A task that has begun may overrun this part's deadline, or the process would be lost again."""
        for entry in entries:
            if time.monotonic() < self.deadline("recompiling"):
                worker.run(self.time_limit(entry), measuring.warm_up, self.backend, entry)
                self.compiled_by[entry] = worker, worker.process
        self.release(worker)

    def time_all(self):
        """One at a time, while the other workers are idle."""
        for entry in self.in_timing_order():
            record, (worker, _), limit = self.checked[entry], self.compiled_by[entry], self.time_limit(entry)
            outcome = worker.run(limit, measuring.measure, self.backend, entry, True)
            if outcome.status == "failed" and entry.peer:  # not everything in torch can be captured
                outcome = worker.run(limit, measuring.measure, self.backend, entry, False)
            self.update(record, outcome.as_record(), quietly=self.options.rehearse)

    def measure_constants(self, worker):
        for name in microbenchmarks.MICROBENCHMARKS:
            self.run_steps(worker, self.add("constants", name=name), name, (microbenchmarks.measure, TASK_SECONDS))

    def sanitize(self, program, tool, _):
        record = self.add("sanitizer", program=program, tool=tool)
        self.update(record, sanitizer.sanitize(self.backend, program, tool, self.deadline("all") - time.monotonic()))
