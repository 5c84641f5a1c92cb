"""A ResNet's basic block, with its batch norms folded into scales and shifts. Each convolution is one implicit GEMM."""

import numpy as np

import tkdsl as tk


@tk.kernel(example="f16[B=32, H=28, W=28, C=128], f16[3, 3, C, C], f16[3, 3, C, C], f32[2, C], f32[2, C]")
def resnet_block(x, first, second, scales, shifts):
    y = tk.conv(x, first, padding="same", channels_last=True)
    y = tk.relu(y * scales[0] + shifts[0]).astype(x.dtype)
    y = tk.conv(y, second, padding="same", channels_last=True)
    return tk.relu(y * scales[1] + shifts[1] + x).astype(x.dtype)


def reference(x, first, second, scales, shifts):
    def layer(image, w, i):
        windows = np.lib.stride_tricks.sliding_window_view(
            np.pad(image, [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (1, 2)
        )
        return np.tensordot(windows, w, ([4, 5, 3], [0, 1, 2])) * scales[i] + shifts[i]

    return np.maximum(layer(np.maximum(layer(x, first, 0), 0), second, 1) + x, 0)


def inputs(draw, B=2, H=7, W=6, C=40):
    weights = [draw.normal(3, 3, C, C) * (9 * C) ** -0.5 for _ in range(2)]
    return draw.normal(B, H, W, C), *weights, draw.normal(2, C, dtype=np.float32), draw.normal(2, C, dtype=np.float32)


if __name__ == "__main__":
    from demo import Draw, compare

    compare(resnet_block, reference, *inputs(Draw()))
