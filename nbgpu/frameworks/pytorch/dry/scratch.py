"""What CUDA kernels take from the allocator beside their results, which no shape shows."""

from __future__ import annotations

import math
import os
import re
from typing import Any, Callable, Iterable

import torch

from nbgpu.frameworks import cuda
from nbgpu.frameworks.dry.run import Rehearsal
from nbgpu.model import Category
from nbgpu.units import KIB

aten = torch.ops.aten
#: An RTX 3090's.
_IMAGINED_THREADS = 82 * 1536
_MATRIX_PRODUCTS = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.mv, aten.addmv, aten.dot)
#: The first so many arguments of these are copied unless they are contiguous.
_NEED_CONTIGUOUS = {
    aten._softmax: 1,
    aten._log_softmax: 1,
    aten._softmax_backward_data: 2,
    aten._log_softmax_backward_data: 2,
    aten.native_layer_norm: 1,
    aten.native_layer_norm_backward: 2,
    aten.embedding_dense_backward: 1,
    aten.nll_loss_forward: 1,
}
#: These take channels first or last, and copy anything else.
_NEED_A_FORMAT = {aten.convolution: 1, aten.convolution_backward: 2, aten.max_pool2d_with_indices: 1}


def workspace_bytes(capability: tuple[int, int]) -> int:
    """cuBLAS gets one for each thread that uses it, which is never given back."""
    default = ":4096:8" if capability[0] >= 9 else ":4096:2:16:8"
    pairs = re.findall(r":(\d+):(\d+)", os.environ.get("CUBLAS_WORKSPACE_CONFIG", default))
    return sum(int(size) * KIB * int(count) for size, count in pairs)


class Scratch:
    def __init__(self, run: Rehearsal, workspace_bytes: int, workspaces_held: int, is_here: bool) -> None:
        self._run, self._workspace_bytes, self._is_here = run, workspace_bytes, is_here
        #: Each is whether it is of the backward pass, which has a thread of its own.
        self._with_workspace = set([False, True][:workspaces_held])
        self.is_in_backward = False

    def use(self, op: Any, args: Any, result: Any) -> None:
        trace = self._run.trace
        if op is aten.sum.dim_IntList:
            trace.use_briefly(
                [_of_a_sum_down_columns(args[0], args[1], self._resident_threads())], Category.ACTIVATIONS
            )
        sizes_of = _SIZES.get(op.overloadpacket)
        if sizes_of is None:
            return
        sizes, multiplies = list(sizes_of(args)), op.overloadpacket in _MATRIX_PRODUCTS
        is_convolution = op.overloadpacket in (aten.convolution, aten.convolution_backward)
        if is_convolution and torch.backends.cudnn.enabled:
            self._run.note("cuDNN's workspaces are not counted. It makes do with smaller ones when the card is short.")
        elif is_convolution:
            sizes.append(_of_unfolding(op, args, result))
            multiplies = sizes[-1] > 0
        blocks = [trace.take(nbytes, Category.ACTIVATIONS) for nbytes in sizes if nbytes]
        if multiplies and self.is_in_backward not in self._with_workspace:
            self._with_workspace.add(self.is_in_backward)
            trace.take(self._workspace_bytes, Category.UNNAMED)
        for block in blocks:
            trace.free(block)

    def _resident_threads(self) -> int:
        return (self._is_here and cuda.resident_threads(self._run.trace.card or 0)) or _IMAGINED_THREADS


def _of_a_sum_down_columns(tensor: Any, dimensions: Any, resident_threads: int) -> int:
    """A bias's gradient is one. Blocks of 32 by 4 threads, each with 4 columns, stage their sums (Reduce.cuh)."""
    summed = {it % max(1, tensor.dim()) for it in dimensions or ()}
    if not summed or not tensor.numel() or any(tensor.stride(it) == 1 and tensor.shape[it] > 1 for it in summed):
        return 0
    rows = math.prod(tensor.shape[it] for it in summed)
    columns, each, blocks = tensor.numel() // rows, math.ceil(rows / 4), resident_threads // 128
    across = math.ceil(columns / 128)
    if each < 256 or across > blocks or columns < 128:
        return 0
    down = max(min(math.ceil(blocks / across), math.ceil(each / 16)), math.ceil(each / 256))
    return int(4 * columns * down * 128) if down > 1 else 0


def _of_unfolding(op: Any, args: Any, result: Any) -> int:
    """Without cuDNN, one sample at a time is unfolded into a matrix (ConvolutionMM2d.cu), unless it is depthwise."""
    if op.overloadpacket is aten.convolution:
        given, weight, output, is_transposed, groups = args[0], args[1], result, args[6], args[8]
    else:
        given, weight, output, is_transposed, groups = args[1], args[2], args[0], args[7], args[9]
    if groups > 1 and groups == given.shape[1]:
        return 0
    return int(weight.nbytes // len(weight) * math.prod((given if is_transposed else output).shape[2:]))


def _copies(count: int, is_fine: Callable[[Any], bool]) -> Callable[[Any], Iterable[int]]:
    return lambda args: [it.nbytes for it in args[:count] if isinstance(it, torch.Tensor) and not is_fine(it)]


def _has_a_format(tensor: Any) -> bool:
    return bool(tensor.is_contiguous() or tensor.movedim(1, -1).is_contiguous())


def _suits_blas(matrix: Any) -> bool:
    if matrix.dim() < 2:
        return True
    (rows, columns), (down, across) = matrix.shape[-2:], matrix.stride()[-2:]
    return bool((across == 1 and down >= columns) or (down == 1 and across >= rows) or 1 in (rows, columns))


def _of_attention_backward(args: Any) -> Iterable[int]:
    """Both fused kernels add up the query's gradient in float32, in tiles."""
    batch, heads, length, width = args[1].shape
    rows = batch * heads * -(-length // 128) * 128
    return rows * 4, rows * -(-width // 32) * 32 * 4


_SIZES: dict[object, Callable[[Any], Iterable[int]]] = {
    **{op: _copies(3, _suits_blas) for op in _MATRIX_PRODUCTS},
    **{op: _copies(count, torch.Tensor.is_contiguous) for op, count in _NEED_CONTIGUOUS.items()},
    **{op: _copies(count, _has_a_format) for op, count in _NEED_A_FORMAT.items()},
    aten._scaled_dot_product_flash_attention_backward: _of_attention_backward,
    aten._scaled_dot_product_efficient_attention_backward: _of_attention_backward,
}
