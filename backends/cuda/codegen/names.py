"""Users' names and source lines, made safe to stand in C++."""

from __future__ import annotations

import re
import unicodedata
from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager

from tkdsl.backends.cuda.codegen.prelude import definitions

_KEYWORDS = """
alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t class compl
concept const const_cast consteval constexpr constinit continue co_await co_return co_yield decltype default delete do
double dynamic_cast else enum explicit export extern false float for friend goto if inline int long mutable namespace
new noexcept not not_eq nullptr operator or or_eq private protected public register reinterpret_cast requires return
short signed sizeof static static_assert static_cast struct switch template this thread_local throw true try typedef
typeid typename typeof union unsigned using virtual void volatile wchar_t while xor xor_eq"""
_MACROS = "assert errno linux unix stdin stdout stderr math_errhandling offsetof i386"
_CALLED = """threadIdx blockIdx exp exp2 expm1 log log2 log1p sqrt rsqrt sin cos tanh erf pow floor ceil rint fabs
expm1f log1pf sqrtf rsqrtf sinf cosf tanhf erff powf floorf ceilf rintf fabsf fma fmaf printf memcpy
log10 atan2 hypot copysign log10f atan2f hypotf copysignf"""
# The printer's own:
_OURS = "i j step chunk tid warpgroup stored tile tile_ptr piece pingpong failed_check has_waited is_first_warp"
_OURS += " tensor_memory"


class Names:
    def __init__(self) -> None:
        self._scopes = [{*f"{_KEYWORDS} {_MACROS} {_CALLED} {_OURS}".split(), *definitions()}]
        self._counts: ChainMap[str, int] = ChainMap()  # for each stem, a suffix up to which all are taken

    @contextmanager
    def scope(self) -> Iterator[None]:
        self._scopes.append(set())
        self._counts = self._counts.new_child()
        yield
        self._scopes.pop()
        self._counts = self._counts.parents

    def fresh(self, wanted: str, outermost: bool = False) -> str:
        stem = identifier(wanted)
        if re.fullmatch(r"[A-Z][A-Z0-9_]{2,}|[A-Z]+_[A-Z].*|(tma|wgmma|tcgen05|cuda).*", stem):  # a macro or a wrapper
            stem += "_"
        name, count = stem, self._counts.get(stem, 0)
        while any(name in scope for scope in self._scopes):
            count += 1
            name = f"{stem.rstrip('_')}_{count}"
        self._counts[stem] = count
        self._scopes[0 if outermost else -1].add(name)
        return name


def identifier(text: str) -> str:
    plain = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    name = re.sub(r"[\W_]+", "_", plain).strip("_")
    return name if name[:1].isalpha() else f"t{name}"


def comment(text: str) -> str:
    """A line comment that cannot end early or swallow the next line."""
    printable = "".join(character if character.isprintable() else " " for character in text)
    return re.sub(r"(\\|\?\?/|\s)+$", "", f"// {printable}")


def string_literal(text: str) -> str:
    """Anything that could end it, or begin an escape, a comment or a trigraph, is spelt in octal."""
    spelt = (
        "\\n" if byte == 10 else chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?/' else f"\\{byte:03o}"
        for byte in text.encode(errors="backslashreplace").replace(b"\0", b"")
    )
    return f'"{"".join(spelt)}"'
