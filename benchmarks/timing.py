"""Times rivals in turn, so that a machine whose speed drifts treats them alike."""

import os
import time

import torch


def add_options(parser, seconds=2.0):
    parser.add_argument("--seconds", type=float, default=seconds, help="how long to time each row, at least")
    parser.add_argument(
        "--busy", action="store_true", help="for a busy machine: use one thread, and count its CPU time"
    )


def best_times(runs, options):
    """The least seconds that each of the functions in the dict `runs` took, after one call to warm it up."""
    clock, times = time.process_time if options.busy else time.perf_counter, {name: [] for name in runs}
    for run in runs.values():
        run()
    while min(map(len, times.values())) < 3 or sum(map(sum, times.values())) < options.seconds:
        for name, run in runs.items():
            start = clock()
            run()
            times[name].append(clock() - start)
    return {name: min(taken) for name, taken in times.items()}


def use_threads(options):
    """Gives every library the same number, and says which."""

    torch.set_num_threads(1 if options.busy else len(os.sched_getaffinity(0)))
    os.environ["TKDSL_NUM_THREADS"] = str(torch.get_num_threads())
    print(f"Best times; threads: {torch.get_num_threads()}\n")
