"""The consumers' share of an MMA with encoded operands, since `tcgen05` takes metadata and scales from tensor memory.

They copy those there from shared memory, a few iterations ahead of the issuer. They also mend what it cannot take:
the sign of an NVFP4 scale moves onto its values, and fp4 beside fp8 is widened.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tkdsl.ir.core import Op, Shared, Tensor, TensorMemory, Value
from tkdsl.ir.dtypes import float8_e4m3fn, uint32
from tkdsl.ir.encodings import UNORDERED, ExtraWindow
from tkdsl.ir.layouts import TENSOR_LANES, SharedLayout
from tkdsl.ir.ops import replaced
from tkdsl.ir.ops.scheduled import CONSUMERS, ISSUER, TENSOR_MEMORY, Channel
from tkdsl.ir.rewrite import Rewriter
from tkdsl.lowering.gpu.encodings.costs import EXTRA_SLOTS, WIDENED_SLOTS, encodings_of, is_widened, slot_columns
from tkdsl.lowering.gpu.layouts.coalescing import swizzled
from tkdsl.lowering.gpu.layouts.views import Arranged
from tkdsl.lowering.gpu.tensor_memory.accumulators import Use
from tkdsl.lowering.gpu.tensor_memory.operand_channels import axes_in, new_name
from tkdsl.lowering.gpu.tensor_memory.placement import Placement


class EncodedOperands:
    def __init__(self, out: Rewriter, placement: Placement, channels: dict[str, Channel]) -> None:
        self.out, self.channels, order = out, channels, placement.accumulators.order
        self.signed: dict[Value, dict[Value, Use]] = {}  # by the later to arrive of values and scales, and the values
        for dot in placement.plans:
            for side, scales in enumerate(dot.extras):
                if (encoding := encodings_of(dot)[side]) and encoding.is_signed:
                    sources = [Arranged.of(x).source for x in (dot.operands[side], scales)]
                    later = max(sources, key=lambda x: order[x.producer] if x.producer else 0)
                    self.signed.setdefault(later, {})[sources[0]] = Use(dot, side)

    def take_signs(self, source: Value, arrived: Mapping[Use, Value]) -> None:
        """Once for each tile of values, however many MMAs read it."""
        for use in self.signed.get(source, {}).values():
            dot, side = use
            operands = [arrived.get(use) or self._view(dot.operands[side]), self._view(dot.extras[side])]
            encodings = replaced(encodings_of(dot), 1 - side, None)
            window = ExtraWindow(self.out.mapped(dot["windows"][side].first), 0, 0)
            self.out.add("take_signs", operands, encodings=encodings, windows=(window,))

    def _view(self, old: Value) -> Value:
        source = Arranged.of(old).source
        return self.out.arrange(self.out[source], axes_in(source, old))

    def multiply(self, dot: Op, operands: Sequence[Value], channel: str) -> None:
        """`operands` are those of a plain `tensor_mma`."""
        encodings, operands = list(encodings_of(dot)), list(operands)
        side, given = next((side, x) for side, x in enumerate(encodings) if x)
        depth = operands[side].type.static_shape[1 - side] * operands[side].dtype.bits // given.bits
        for side, encoding in enumerate(encodings):
            if encoding and is_widened(dot, side):
                shape = replaced(operands[side].type.static_shape, 1 - side, depth)
                tile = Shared(float8_e4m3fn, shape, swizzled(shape, 1 - side, 1, {}))
                name = self._open("widened", Channel("", (tile,), WIDENED_SLOTS, CONSUMERS, ISSUER))
                self.out.add("stage_widened", [operands[side]], ring=name, axis=1 - side)
                operands[side] = self._receive(name)
                encodings[side] = replace(encoding, values=float8_e4m3fn.short)
        columns = slot_columns(dot, dot.result.type.static_shape, depth)
        slot = TensorMemory(uint32, (TENSOR_LANES, columns), SharedLayout((0, 1), 0))
        name = self._open("extras", Channel("", (slot,), EXTRA_SLOTS, CONSUMERS, ISSUER, TENSOR_MEMORY))
        kept = {key: self.out.mapped(x) for key, x in dot.attributes.items() if key in ("windows", *UNORDERED)}
        self.out.add(
            "stage_extras",
            [self.out[x] for x in dot.extras],
            ring=name,
            encodings=tuple(encodings),
            depth=depth,
            **kept,
        )
        self.out.add("tensor_mma", [*operands, self._receive(name)], channel=channel, encodings=tuple(encodings))

    def _open(self, stem: str, channel: Channel) -> str:
        name = new_name(stem, self.channels)
        self.channels[name] = replace(channel, name=name)
        return name

    def _receive(self, name: str) -> Value:
        (tile,) = self.channels[name].tiles
        return self.out.value("receive", [], Tensor(tile.dtype, tile.shape), channel=name, part=0, kept=False)
