"""The torch modules that are timed under `torch.compile(backend="tkdsl")`, beside eager and Inductor.

To add one, give it a row in `MODELS` and a function in `torch_models.py`. Only the workers import that file, and torch.
"""

from dataclasses import dataclass, field

from benchmarks.gpu_suite.peers import Peer


@dataclass(frozen=True)
class Model:
    """`function` takes the sizes, and gives a module and its inputs."""

    function: str
    full: tuple
    small: tuple
    tolerance: float = 8e-3  # Each op of a block rounds its result to float16.
    peers: tuple = (Peer("eager", "eager_module"), Peer("Inductor", "inductor_module"))
    constants: dict = field(default_factory=dict)
    flops = None
    runners_up = 0
    has_lists = False

    def make(self, sizes, device):
        """In float16, for inference."""
        import torch

        from benchmarks.gpu_suite import torch_models

        torch.manual_seed(0)
        with torch.device(device):
            module, *inputs = getattr(torch_models, self.function)(*sizes)
        return module.eval().requires_grad_(False), *inputs


MODELS = {
    # batch, tokens, heads, heads of keys, head size, hidden size of the MLP
    "model Llama block": Model("llama_block", (4, 2048, 32, 8, 128, 14336), (1, 24, 2, 1, 32, 96)),
    # batch, channels, the image's side
    "model ResNet block": Model("resnet_block", (32, 64, 56), (2, 16, 7)),
}
