"""A small case of each example that makes its own inputs."""

import importlib
from dataclasses import dataclass, field

import demo


@dataclass(frozen=True)
class Case:
    """`factors` is the dtype of the operands of its matrix products, if it has any."""

    example: str
    factors: str | None = "float16"
    constants: dict = field(default_factory=dict)
    sizes: dict = field(default_factory=dict)

    def __str__(self):
        return " ".join([self.example, *(f"{key}={value}" for key, value in (self.constants | self.sizes).items())])

    @property
    def module(self):
        return importlib.import_module(self.example)

    @property
    def kernel(self):
        return getattr(self.module, self.example)

    @property
    def tolerance(self):
        """Of the largest value of a result."""
        return getattr(self.module, "TOLERANCE", demo.TOLERANCE)

    def arguments(self):
        return self.module.inputs(demo.Draw(), **self.sizes)

    def reference(self, arguments):
        return self.module.reference(*demo.widened(arguments), **self.constants)


CASES = [
    Case("attention_paged"),
    Case("attention_latent"),
    Case("attention_varlen"),
    Case("attention_within_documents", sizes={"N": 72}),
    Case("rope", None),
    Case("matmul_moe"),
    Case("multi_lora"),
    Case("matmul_w4a16"),
    Case("matmul_w4a8", "int8"),
    Case("matmul_w6a16"),
    Case("matmul_nf4"),
    Case("matmul_fp8", "float8_e4m3fn"),
    Case("matmul_mxfp4", "bfloat16"),
    Case("matmul_mxfp8", "bfloat16"),
    Case("matmul_nvfp4", "bfloat16"),
    Case("matmul_sparse"),
    Case("attention_fp8", "float8_e4m3fn"),
    Case("matmul_int8_slices", "int8"),
    Case("selective_scan", None),
    Case("gated_linear_attention"),
    Case("gated_delta_net"),
    Case("mamba2_ssd"),
    Case("convolution"),
    Case("resnet_block"),
    Case("matmul_block_sparse"),
    Case("nearest_neighbours"),
    Case("dropout", None),
    Case("adamw", None),
    Case("histogram", None),
    Case("quantise_nvfp4", None),
    Case("fft_convolution", None),
    Case("top_p_sampling", None),
    Case("moe_routing", None),
    Case("masked_cross_entropy", None),
]
VARIATIONS = [
    Case("attention_varlen", constants={"causal": False}, sizes={"T": 40, "H": 2, "S": 30}),
    Case("rope", None, {"interleaved": True}),
    Case("matmul_moe", constants={"top": 1}, sizes={"T": 3, "E": 8}),
    Case("matmul_w4a16", sizes={"M": 1, "K": 200, "N": 3}),
    Case("matmul_w4a16", sizes={"M": 130}),
    Case("selective_scan", None, sizes={"B": 2, "L": 1100, "D": 3}),
    Case("convolution", constants={"stride": 2}, sizes={"C": 3}),
    Case("nearest_neighbours", constants={"k": 1}),
    Case("nearest_neighbours", constants={"k": 20}, sizes={"N": 20}),
]
