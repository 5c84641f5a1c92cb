"""The handler of XLA's foreign function interface (FFI), which is generated here so that users need no C compiler.

A custom call names its `Launch` by a key. The handler looks that up, fills in the addresses of XLA's buffers, and
calls the CPU's code, all without the GIL. It enters Python for any other back end, and to report an error.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import hashlib
import os
import struct
import time
from ctypes import CFUNCTYPE, c_char_p, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any

import jax

from tkdsl.backends.cpu.codegen import interrupts
from tkdsl.backends.cpu.llvm import native
from tkdsl.backends.cpu.llvm.builder import Code, Module
from tkdsl.backends.cpu.llvm.registers import Index, Register, Variable
from tkdsl.backends.cpu.program import Slots
from tkdsl.backends.cpu.scratch import ALIGNMENT
from tkdsl.errors import BackendError
from tkdsl.jax.launches import Launch
from tkdsl.runtime.dispatch import Compiling

TARGET = "tkdsl"

# Where XLA's structures have their fields, in 8-byte words, from version 0.3 of `xla/ffi/api/c_api.h`.
VERSION = 0, 3
EXTENSION, API, CONTEXT, OPERANDS, RESULTS, ATTRIBUTES = 1, 2, 3, 5, 10, 15  # in a call frame
COUNT, BUFFERS, VALUES = 2, 4, 5  # in its lists of buffers and of attributes
BUFFER_DATA, SCALAR_DATA = 3, 1
EXTENSION_TYPE, METADATA = 1, 3
CREATE_ERROR, GET_STREAM = 6, 10  # in the API
ASKS_FOR_METADATA, UNKNOWN_ERROR = 1, 2  # values of enumerations

# A launch's record is these words, then its slots, then the slot of each buffer. Each bucket heads a list of records.
NEXT, KEY, ENTRY, SLOT_COUNT, SLOTS = range(5)
_buckets = (c_uint64 * 1024)()
_launches: dict[int, Launch] = {}
_kept: list[Any] = []  # whatever native code may use: nothing tells when XLA has dropped an executable
_ENVIRONMENT = c_uint64 * 16  # room for a `fenv_t`
RUNNING, IS_CLOSED = range(2)  # how many calls are in the handler, and whether it admits no more
_gate = (c_int64 * 2)()


def register(launch: Launch) -> int:
    """Gives the key for its custom call. That depends only on what it runs, so JAX's persistent cache can keep it."""
    key = int.from_bytes(hashlib.sha256(launch.identity.encode()).digest()[:8]) >> 1
    with Compiling.lock:
        handler()
        old, bucket = _launches.get(key), key % len(_buckets)
        _launches[key] = launch
        if old is None or (old.entry, old.slots) != (launch.entry, launch.slots):
            words = [_buckets[bucket], key, launch.entry, len(launch.slots), *launch.slots, *launch.buffers]
            _kept.extend([record := (c_uint64 * len(words))(*words), launch])
            _buckets[bucket] = ctypes.addressof(record)
    return key


@functools.cache
def handler() -> int:
    """The address of the handler, which this registers with XLA."""
    _kept.append(environment := _ENVIRONMENT())
    ctypes.CDLL(None).fegetenv(environment)
    module = Module(native.host())
    with module.define("run", "ptr", returns="ptr") as code:
        _write_handler(code, ctypes.addressof(environment))
    with module.define("handle", "ptr", returns="ptr", public=True) as code:
        _write_gate(code)
    _kept.append(library := native.Library(native.assemble(str(module), native.host()), "handle"))
    for platform in ("cpu", "CUDA"):
        jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(library["handle"]), platform)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((_kept, _gate)))  # XLA's threads may outlast this module.
    atexit.register(_close)
    os.register_at_fork(after_in_child=lambda: atexit.unregister(_close))
    return library["handle"]


def _close() -> None:
    """XLA joins its threads with the GIL held, so a call that needed Python by then would hang the process."""
    try:
        for array in jax.live_arrays():
            with contextlib.suppress(Exception):  # Nothing asked for this result.
                array.block_until_ready()
    finally:
        _gate[IS_CLOSED] = True
    time.sleep(0)  # Taking the GIL again is a memory fence.
    while _gate[RUNNING]:
        time.sleep(0.001)


def _word(address: Register, number: Index, element: str = "i64") -> Register:
    return address.code.load(address.offset(number, "i64"), element)


def _is_set(pointer: Register) -> Register:
    return pointer.convert("ptrtoint", "i64").compare("ne", 0)


def _address(target: Any) -> int:
    """Of a ctypes function, array or string."""
    return ctypes.cast(target, c_void_p).value or 0


def _pointer(code: Code, target: Any) -> Register:
    return code.index(_address(target)).convert("inttoptr", "ptr")


def _write_gate(code: Code) -> None:
    (frame,), gate, error = code.parameters, _pointer(code, _gate), Variable(_pointer(code, None))
    running, is_closed = (gate.offset(word, "i64") for word in (RUNNING, IS_CLOSED))
    code.value("i64", 0, f"atomicrmw add {running}, i64 1 seq_cst")
    is_open = code.value("i64", 0, f"load atomic i64, {is_closed} seq_cst, align 8").compare("eq", 0)
    with code.when(is_open) as otherwise:
        error.set(code.call("run", frame, returns="ptr"))
        otherwise()
        _kept.append(message := c_char_p(b"BackendError: a kernel cannot run, since the process is exiting"))
        _kept.append(arguments := _arguments(_address(message), UNKNOWN_ERROR))
        create_error = _word(_word(frame, API, "ptr"), CREATE_ERROR, "ptr")
        error.set(code.call(create_error, _pointer(code, arguments), returns="ptr"))
    code.value("i64", 0, f"atomicrmw sub {running}, i64 1 seq_cst")
    code.do(f"ret {error.get()}")


def _write_handler(code: Code, environment: int) -> None:
    (frame,), null = code.parameters, _pointer(code, None)
    with code.when(_is_set(extension := _word(frame, EXTENSION, "ptr"))):  # noqa: SIM117  (the next test reads it)
        with code.when(_word(extension, EXTENSION_TYPE, "i32").compare("eq", ASKS_FOR_METADATA)):
            code.call(_pointer(code, _describe), _word(extension, METADATA, "ptr"))
            code.leave(str(null))
    first = _word(_word(frame, ATTRIBUTES + VALUES, "ptr"), 0, "ptr")  # XLA sorts them by name.
    key = _word(_word(first, SCALAR_DATA, "ptr"), 0)

    def finish(slots: Register) -> Register:
        return code.call(_pointer(code, _finish), frame, key, slots, returns="ptr")

    found = Variable(_word(_pointer(code, _buckets), key.binary("urem", len(_buckets)), "ptr"))

    def is_another() -> Register:
        with code.unless(_is_set(found.get())):
            code.leave(str(finish(null)))
        return _word(found.get(), KEY).compare("ne", key)

    with code.repeat_while(is_another):
        found.set(_word(found.get(), NEXT, "ptr"))
    slots, error, own = _filled_slots(frame, found.get()), Variable(null), code.stack("[16 x i64]")
    # XLA's threads flush subnormal numbers to zero, and so would any thread that they start.
    code.call("fegetenv", own, returns="i32")
    code.call("fesetenv", _pointer(code, environment), returns="i32")
    with code.when(_is_set(entry := _word(found.get(), ENTRY, "ptr"))) as otherwise:
        with code.when(_stops(entry, slots)):
            error.set(finish(slots))
        otherwise()
        error.set(finish(slots))
    code.call("fesetenv", own, returns="i32")
    code.do(f"ret {error.get()}")


def _stops(entry: Register, slots: Register) -> Register:
    """Runs the CPU's code, and gives whether a check failed. It is never time to poll, which would enter Python."""
    code, state, scratch = slots.code, slots.code.stack("[4 x i64]"), slots.offset(Slots.SCRATCH, "i64")
    code.store((code.load(scratch, "i64") + (ALIGNMENT - 1)) & -ALIGNMENT, scratch)
    code.store(0, state.offset(interrupts.STOPPED, "i64"))
    code.store((1 << 63) - 1, state.offset(interrupts.DEADLINE, "i64"))
    code.store(code.address_of(code.module.shared(_do_nothing, ["ptr"])), state.offset(interrupts.POLL, "i64"))
    code.call(entry, slots, state, returns="i1")
    return interrupts.is_stopped(state)


def _do_nothing(code: Code) -> None:
    pass


def _filled_slots(frame: Register, record: Register) -> Register:
    code, count = frame.code, _word(record, SLOT_COUNT)
    slots, places = code.value("ptr", 0, f"alloca i64, {count}"), record.offset(count + SLOTS, "i64")
    code.copy_bytes(slots, record.offset(SLOTS, "i64"), count * 8)
    for listed in (OPERANDS, RESULTS):
        with code.count(0, length := _word(frame, listed + COUNT)) as i:
            buffer = _word(_word(frame, listed + BUFFERS, "ptr"), i, "ptr")
            code.store(_word(buffer, BUFFER_DATA), slots.offset(_word(places, i), "i64"))
        places = places.offset(length, "i64")
    return slots


@CFUNCTYPE(None, c_void_p)
def _describe(metadata: int) -> None:
    """Gives the version. With no traits, XLA will not record the call in a CUDA graph."""
    version = struct.pack("NPii", struct.calcsize("NPii"), 0, *VERSION)
    ctypes.memmove(metadata + ctypes.sizeof(c_size_t), version, len(version))


def _field(address: int, number: int) -> int:
    return c_uint64.from_address(address + 8 * number).value


def _arguments(*fields: int) -> Any:
    """Each of XLA's functions takes a structure that starts with its own size and an extension."""
    return (c_uint64 * (2 + len(fields)))(8 * (2 + len(fields)), 0, *fields)


def _call_xla(frame: int, function: int, *fields: int) -> tuple[int | None, list[int]]:
    """Gives the function's error, and the fields afterwards."""
    words = _arguments(*fields)
    return CFUNCTYPE(c_void_p, c_void_p)(_field(_field(frame, API), function))(words), words[2:]


def _stream(frame: int) -> int:
    error, (_, stream) = _call_xla(frame, GET_STREAM, _field(frame, CONTEXT), 0)
    if error:
        raise BackendError("XLA has no stream for this call")
    return stream


@CFUNCTYPE(c_void_p, c_void_p, c_int64, ctypes.POINTER(c_uint64))
def _finish(frame: int, key: int, slots: Any) -> int | None:
    try:
        if not slots:
            hint = "compile the function again in this process; JAX's compilation cache can keep XLA's own work"
            raise BackendError("this executable calls a kernel that another process compiled", hint=hint)
        launch = _launches[key]
        launch.finish(slots[: len(launch.slots)], functools.partial(_stream, frame))
    except BaseException as error:  # Nothing can pass through XLA.
        message = c_char_p(f"{type(error).__name__}: {error}".encode(errors="replace"))
        return _call_xla(frame, CREATE_ERROR, _address(message), UNKNOWN_ERROR)[0]
    return None
