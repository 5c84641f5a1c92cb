"""Split PTX text into functions, declarations and statements. Operands stay text until they are decoded."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from tkdsl.errors import BackendError

from .types import DTYPES

NAME = r"[A-Za-z_$%][\w$]*"
_IGNORED = re.compile(r'"[^"\n]*"|//[^\n]*|/\*.*?\*/|\.(?:loc|file)[ \t][^\n]*|\.section\s[^{]*\{[^}]*\}', re.S)
_MODULE_ITEM = re.compile(
    r"\s*(?:\.(?P<setting>version|target|address_size)[ \t]+(?P<value>[^\n]+)"
    r"|(?:\.(?:visible|extern|weak)\s+)*\.(?P<kind>entry|func)\s*(?:\((?P<results>[^)]*)\))?"
    rf"\s*(?P<name>{NAME})\s*(?:\((?P<parameters>[^)]*)\))?(?P<directives>[^{{;]*)(?P<opening>[{{;])"
    r"|(?P<declaration>\.[^;]*);)"
)
_BODY_ITEM = re.compile(
    rf"\s*(?:({NAME})\s*:(?!:)|(?:@\s*(!?\s*{NAME})\s+)?([a-z][\w.:]*)([^;]*);|([{{}}])|(\.[^;]*);)"
)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|\([^)]*\)|[^,\s][^,]*")
_ATTRIBUTES = re.compile(r"(?:\s*\.(?:align\s+\d+|[\w:]+))+")
_DECLARATOR = re.compile(rf"\s*({NAME})\s*(?:<\s*(\d+)\s*>|((?:\[\s*\d*\s*\]\s*)*))\s*")
_UNREADABLE = re.compile(r"[^\t-\r -~]|\d{400}")  # longer than any number needs, and too long for Python
_DEEPEST_SCOPE = 64
_LARGEST = {"param": 32764, "local": 512 << 10, "shared": 1 << 20, "const": 64 << 10, "global": 1 << 28, "reg": 1 << 28}
_DIRECTIVE_LENGTHS = {
    **dict.fromkeys(("maxntid", "reqntid", "reqnctapercluster"), (1, 2, 3)),
    **dict.fromkeys(("maxnreg", "minnctapersm", "maxclusterrank"), (1,)),
}


@dataclass(eq=False)
class Variable:
    name: str
    space: str
    type: str
    count: int  # elements; for registers, how many numbered ones `name<count>` declares
    alignment: int
    initial: list[str]
    line: int

    @property
    def size(self) -> int:
        return self.count * DTYPES[self.type].itemsize


@dataclass(eq=False)
class Scope:
    """The names declared between one pair of braces."""

    parent: Scope | None
    variables: dict[str, Variable] = field(default_factory=dict)
    numbered: dict[str, Variable] = field(default_factory=dict)
    labels: dict[str, int] = field(default_factory=dict)  # the index of the statement that follows
    branch_tables: dict[str, list[str]] = field(default_factory=dict)

    def declare(self, variables: list[Variable]) -> None:
        for variable in variables:
            is_numbered = variable.space == "reg" and variable.count > 0
            (self.numbered if is_numbered else self.variables)[variable.name] = variable

    def find(self, name: str) -> Variable | None:
        stem = name.rstrip("0123456789")
        family = self.numbered.get(stem)
        if family and stem != name and int(name[len(stem) :]) < family.count:
            return family
        return self.variables.get(name) or (self.parent.find(name) if self.parent else None)

    def outwards(self) -> list[Scope]:
        return [self, *self.parent.outwards()] if self.parent else [self]


class Statement(NamedTuple):
    opcode: str
    operands: list[str]
    guard: str | None
    line: int
    scope: Scope


LABEL = ":"  # the opcode of the statement that stands for a label


@dataclass(eq=False)
class Function:
    name: str
    is_entry: bool
    parameters: list[Variable]
    results: list[Variable]
    directives: dict[str, tuple[int, ...]]
    body: list[Statement] = field(default_factory=list)


@dataclass
class Module:
    target: str = ""
    architecture: int = 0  # 90 for sm_90a
    scope: Scope = field(default_factory=lambda: Scope(None))
    functions: dict[str, Function] = field(default_factory=dict)


def split_operands(text: str) -> list[str]:
    text = "".join(text.split())
    if "{" in text or "[" in text or "(" in text:
        return _OPERAND.findall(text)
    return text.split(",") if text else []


def parse(ptx: str) -> Module:
    return _Parser(ptx).module()


def malformed(ptx: str, line: int, problem: str) -> BackendError:
    text = " ".join(ptx.split("\n")[line - 1].split())
    return BackendError(f"PTX line {line}: {problem}\n    {text[:200]}")


class _Parser:
    def __init__(self, ptx: str) -> None:
        self.ptx = ptx
        self.text = _IGNORED.sub(lambda match: "\n" * match[0].count("\n"), ptx).rstrip()
        self.position = 0
        self.line = 1
        self.counted = 0  # newlines are counted up to here

    def take(self, pattern: re.Pattern[str]) -> re.Match[str]:
        match = pattern.match(self.text, self.position)
        found = match[0] if match else self.text[self.position :]
        start = self.position + len(found) - len(found.lstrip())
        self.line += self.text.count("\n", self.counted, start)
        self.counted = start
        if not match:
            raise self.error("cannot parse this" if found else "the text ends inside a function")
        self.position = match.end()
        return match

    def error(self, problem: str) -> BackendError:
        return malformed(self.ptx, self.line, problem)

    def module(self) -> Module:
        module = Module()
        if unreadable := _UNREADABLE.search(self.text):
            self.line += self.text.count("\n", 0, unreadable.start())
            raise self.error(f"cannot parse {unreadable[0][:20]!r}")
        while self.position < len(self.text):
            item = self.take(_MODULE_ITEM)
            if item["setting"] == "target" and (target := re.search(r"sm_(\d+)[af]?", item["value"])):
                module.target, module.architecture = target[0], int(target[1])
            elif item["setting"] == "address_size" and item["value"].strip() != "64":
                raise self.error("only 64-bit addresses are simulated")
            elif item["declaration"]:
                module.scope.declare(self.variables(item["declaration"]))
            elif item["opening"] == "{":
                module.functions[item["name"]] = self.function(item, module.scope)
        if not module.architecture:
            raise self.error("the PTX names no .target")
        return module

    def function(self, header: re.Match[str], outer: Scope) -> Function:
        parameters, results = (
            [variable for text in (header[part] or "").split(",") for variable in self.variables(text)]
            for part in ("parameters", "results")
        )
        directives = {
            name: tuple(map(int, re.findall(r"\d+", numbers)))
            for name, numbers in re.findall(r"\.(\w+)([\s\d,]*)", header["directives"])
        }
        for name, numbers in directives.items():
            if name in _DIRECTIVE_LENGTHS and (len(numbers) not in _DIRECTIVE_LENGTHS[name] or 0 in numbers):
                raise self.error(f"the numbers after .{name} are not valid")
        function = Function(header["name"], header["kind"] == "entry", parameters, results, directives)
        scope = Scope(outer)
        scope.declare(parameters + results)
        self.body(function.body, scope)
        function.body.append(Statement("ret", [], None, self.line, scope))
        return function

    def body(self, statements: list[Statement], scope: Scope) -> None:
        if len(scope.outwards()) > _DEEPEST_SCOPE:
            raise self.error(f"braces nest more than {_DEEPEST_SCOPE} deep")
        latest_label = ""
        while True:
            label, guard, opcode, operands, brace, directive = self.take(_BODY_ITEM).groups()
            if opcode:
                guard = guard and guard.replace(" ", "")
                statements.append(Statement(opcode, split_operands(operands), guard, self.line, scope))
                if "" in statements[-1].operands:
                    raise self.error("an operand is missing")
            elif label:
                if label in scope.labels:
                    raise self.error(f"the label {label} is defined twice")
                statements.append(Statement(LABEL, [], None, self.line, scope))
                scope.labels[label] = len(statements)
                latest_label = label
            elif brace == "{":
                self.body(statements, Scope(scope))
            elif brace:
                return
            elif directive.startswith(".branchtargets"):
                scope.branch_tables[latest_label] = split_operands(directive.removeprefix(".branchtargets"))
            elif not directive.startswith(".pragma"):
                scope.declare(self.variables(directive))

    def variables(self, declaration: str) -> list[Variable]:
        declaration, _, initialiser = declaration.partition("=")
        if not declaration.strip() or declaration.startswith(".pragma"):
            return []
        attributes = _ATTRIBUTES.match(declaration)
        words = attributes[0].replace(".", " ").split() if attributes else []
        space = next((word for word in words if word in _LARGEST), None)
        type_name = next((word for word in words if word in DTYPES), None)
        if not attributes or not space or not type_name or {"v2", "v4"}.intersection(words):
            raise self.error("this declaration is not one that the simulator knows")
        # After .ptr, an alignment describes what the parameter points to.
        aligned = "ptr" not in words and re.search(r"\.align\s+(\d+)", attributes[0])
        alignment = int(aligned[1]) if aligned else DTYPES[type_name].itemsize
        if alignment.bit_count() != 1 or alignment > 1 << 16:
            raise self.error(f"{alignment} is not a valid alignment")
        initial = split_operands(initialiser.replace("{", "").replace("}", "").replace("generic(", "").replace(")", ""))
        variables = []
        for text in declaration[attributes.end() :].split(","):
            if not (declarator := _DECLARATOR.fullmatch(text)):
                raise self.error(f"cannot parse the declaration of {text.strip()!r}")
            name, numbered, extents = declarator.groups()
            sizes = [int(size or len(initial)) for size in re.findall(r"\[\s*(\d*)", extents or "")]
            count = int(numbered or 0) if space == "reg" else math.prod(sizes)
            variables.append(Variable(name, space, type_name, count, alignment, initial, self.line))
            if variables[-1].size > _LARGEST[space] or len(initial) > count:
                raise self.error(f"{name} is too large for .{space} memory, or for its initialiser to fit")
        return variables
