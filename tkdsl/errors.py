"""Every error that tkdsl raises, and the source locations that they show."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Location:
    """A span of one source line, with the call that inlined it."""

    file: str
    line: int
    column: int = 0
    end_column: int = 0
    text: str = ""
    function: str = ""
    caller: Location | None = None
    internal: bool = False  # inside tkdsl's own library, which users should not have to read

    def chain(self) -> list[Location]:
        """The user's frames, from the kernel inwards."""
        frames = self.caller.chain() if self.caller else []
        return frames if self.internal and frames else [*frames, self]

    @property
    def innermost(self) -> Location:
        return self.chain()[-1]

    def render(self) -> str:
        return "\n".join(frame._render_frame() for frame in self.chain())

    def _render_frame(self) -> str:
        heading = f"  {self.file}:{self.line}" + (f", in {self.function}" if self.function else "")
        code = self.text.strip()
        if not code:
            return heading
        indent = len(self.text) - len(self.text.lstrip())
        start = max(self.column - indent, 0)
        width = max(min(self.end_column - indent, len(code)) - start, 1)
        return f"{heading}\n    {code}\n    {' ' * start}{'^' * width}"


class Error(Exception):
    """The base of all tkdsl errors: a cause, where it arose, and a remedy."""

    sites: tuple[Location, ...] = ()  # the lines of generated code that a simulator fault names, the faulting one first

    def __init__(self, message: str, location: Location | None = None, hint: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.location = location
        self.hint = hint

    def __str__(self) -> str:
        parts = [self.message, self.location and self.location.render(), self.hint and f"hint: {self.hint}"]
        return "\n".join(part for part in parts if part)


class CompileError(Error):
    """The program is not valid, or the target cannot hold it."""


class ArgumentError(Error):
    """The arguments, signature or options do not suit the kernel."""


class BoundsError(Error):
    """An access lies outside its array."""


class RaceError(Error):
    """Two accesses conflict with nothing to order them, or memory is read before it is written."""


class DeadlockError(Error):
    """No thread can advance."""


class BackendError(Error):
    """A back end is missing something that it needs, or has failed."""


class InternalError(CompileError, BackendError):
    """tkdsl itself is at fault."""


class PerformanceWarning(UserWarning):
    """The program is right, but misses a fast path."""
