"""Schedule files that a release wrote still open and run, although kernels may no longer have the same launches."""

import importlib
import json
from pathlib import Path

import numpy as np
import pytest
from attention_decode import attention_decode
from codegen.common import arguments_for, assert_close, widened
from matmul import matmul
from support import thorough

import tkdsl as tk
from tkdsl.backends.cuda.toolchain import nvrtc

RELEASED = Path(__file__).with_name("released")  # never edit these: users have files like them
DECODING = RELEASED / "attention_decode.sm_90a.json"
ARGUMENTS = {
    "matmul": lambda: arguments_for("f16[130, 72], f16[72, 40]", {}),
    "attention": lambda: arguments_for("f16[1, 1, 140, 64], " * 3, {}),
    "attention_decode": lambda: [
        *arguments_for("f16[1, 1, 1, 64], " + "f16[1, 1, 3000, 64], " * 2, {}),
        np.int32([2900]),
    ],
}


@pytest.fixture(autouse=True)
def without_nvrtc(monkeypatch):
    monkeypatch.setattr(nvrtc, "is_available", lambda: False)


def schedules_of(built):
    return [launch["schedule"] for launch in json.loads(json.dumps(built.report.to_dict()))["launches"]]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("path", sorted(RELEASED.iterdir()), ids=lambda path: path.name)
def test_every_decision_is_kept_and_the_result_is_right(path):
    document = json.loads(path.read_text())
    name, arch = document["kernel"], document["target"]
    module, arguments = importlib.import_module(name), ARGUMENTS[name]()
    kernel = getattr(module, name)
    (built,), filed = schedules_of(kernel.compile(arch=arch, schedule=path)), document["launches"][0]
    kept = filed.keys() - {"registers", "staging"}  # A report gives only as many of these as the passes could use.
    assert {field: built[field] for field in kept} == {field: filed[field] for field in kept}
    got = kernel.on("interpreter", stage="scheduled", arch=arch, schedule=path)(*arguments)
    assert_close(got, module.reference(*widened(arguments)))


@pytest.mark.parametrize("as_list", [thorough(False), True])
def test_a_merge_launch_becomes_a_split_and_the_report_says_so(as_list):
    built = attention_decode.compile(schedule=json.loads(DECODING.read_text())["launches"] if as_list else DECODING)
    (schedule,) = schedules_of(built)
    assert schedule["split"] > 1 and "schedule 2 is for a launch that merges" in str(built.report)


def tuned(*launches):
    return {"version": 1, "kernel": "matmul", "launches": list(launches)}


def test_a_tuned_file_keeps_what_still_fits_and_warns_of_the_rest():
    document = tuned(
        {"tiles": {"t": 8}, "products": []}, {"tiles": {"m": 64, "j": 32}, "products": ["rows"], "stagger": True}
    )
    with pytest.warns(UserWarning) as caught:
        (schedule,) = schedules_of(matmul.compile(schedule=document))
    assert schedule["tiles"]["m"] == 64
    unused = [str(warning.message).partition(" of the schedule is not used")[0] for warning in caught]
    assert unused == ["launch 1", "the tile `j` of 32", "`stagger`"]


def test_a_file_of_several_launches_opens_without_the_name_of_its_kernel():
    document = {"version": 1, "launches": [{"tiles": {"t": 8}}, {"tiles": {"m": 64}}]}
    with pytest.warns(UserWarning, match="has no launch like it"):
        (schedule,) = schedules_of(matmul.compile(schedule=document))
    assert schedule["tiles"]["m"] == 64


def test_a_list_of_the_wrong_length_is_still_a_mistake():
    with pytest.raises(tk.ArgumentError, match="3 schedules were given, but `matmul` has 1 launches"):
        matmul.compile(schedule=[{"tiles": {"m": 64}}, {}, {}])
