"""What PyTorch does otherwise on a card before autograd sees a call: autocast, fused dropout and fused attention.

C++ does these for CUDA tensors alone. Here they are Python kernels on a dispatch key that is on only in a dry run, so
that they catch calls from inside other operators too, as the real ones do.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Iterator

import torch

from nbgpu.frameworks.dry.run import Rehearsal
from nbgpu.frameworks.pytorch.dry import attention, recurrent
from nbgpu.frameworks.pytorch.dry.twins import place_of

aten = torch.ops.aten
#: Graphcore's, for which PyTorch itself registers nothing.
_KEY_NAME = "AutocastIPU"
_KEY = getattr(torch._C.DispatchKey, _KEY_NAME)
_PAST_OURS = torch._C.DispatchKeySet(_KEY)

#: PyTorch's lists for CUDA, from ATen/autocast_mode.h.
LOWERED = str.split("""
    _convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d.input conv_transpose3d.input
    convolution prelu addmm addmv addr matmul einsum mm mv linalg_vecdot linear addbmm baddbmm bmm chain_matmul
    linalg_multi_dot lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell scaled_dot_product_attention
""")
RAISED = str.split("""
    acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow.Tensor_Scalar pow.Tensor_Tensor
    pow.Scalar softplus layer_norm native_layer_norm rms_norm group_norm frobenius_norm.dim nuclear_norm
    nuclear_norm.dim cosine_similarity poisson_nll_loss cosine_embedding_loss nll_loss nll_loss2d hinge_embedding_loss
    kl_div l1_loss smooth_l1_loss huber_loss mse_loss margin_ranking_loss multilabel_margin_loss soft_margin_loss
    triplet_margin_loss multi_margin_loss binary_cross_entropy_with_logits dist pdist cdist renorm logsumexp
    upsample_nearest1d _upsample_nearest_exact1d upsample_nearest2d _upsample_nearest_exact2d upsample_nearest3d
    _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d _upsample_bilinear2d_aa upsample_trilinear3d
    upsample_bicubic2d _upsample_bicubic2d_aa
""")
GIVING_FLOAT32 = str.split("""
    prod prod.dim_int softmax.int log_softmax.int cumprod cumsum linalg_vector_norm linalg_matrix_norm
    linalg_matrix_norm.str_ord sum sum.dim_IntList
""")
WIDENED = str.split("""
    addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add
""")

_active: list[Composites] = []


class Composites:
    def __init__(self, run: Rehearsal, capability: tuple[int, int]) -> None:
        self._run, self._capability = run, capability
        #: The dtype of an autocast that the work did not ask for.
        self.imposed: Any = None
        #: Each weight with its cast, until the autocast ends.
        self.casts: dict[int, tuple[Any, Any]] = {}
        self._is_casting = True

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        _register()
        _active.append(self)
        try:
            with torch._C._IncludeDispatchKeyGuard(_KEY), torch._C._SetExcludeDispatchKeyGuard(_KEY, False):
                yield
        finally:
            _active.pop()
            self.casts.clear()

    def call(self, name: str, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        is_asked = torch.is_autocast_enabled("cuda")
        if is_asked:
            self._run.traits.add("autocast")
        dtype = self._is_casting and (torch.get_autocast_dtype("cuda") if is_asked else self.imposed)
        if dtype:
            args, kwargs = self._cast(name, op, dtype, args, kwargs)
        if name == "dropout" and args[2] and 0 < args[1] < 1 and args[0].numel() and place_of(args[0]) >= 0:
            return aten.native_dropout.default(*args)[0]
        if name in recurrent.CELLS and place_of(args[0]) >= 0:
            return recurrent.cell(name, *args)
        if name in recurrent.LAYERS and args[0].is_meta:
            self._run.note("Recurrent layers are priced as without cuDNN, which keeps less.", is_rough=True)
            return recurrent.layers(name, *args)
        if name == "scaled_dot_product_attention" and place_of(args[0]) >= 0:
            earlier, self._is_casting = self._is_casting, False
            try:
                return attention.as_on_a_card(self._capability, *args, **kwargs)
            finally:
                self._is_casting = earlier
        with torch._C._ExcludeDispatchKeyGuard(_PAST_OURS):
            return op(*args, **kwargs)

    def _cast(self, name: str, op: Any, dtype: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if name == "dropout":
            return args, kwargs
        if name in GIVING_FLOAT32:
            return args, _with_float32_result(op, args, kwargs)
        eligible = [it for it in args if _is_eligible(it)]
        is_wide = name in RAISED or (name in WIDENED and any(it.dtype is torch.float32 for it in eligible))
        cast = functools.partial(self._as, torch.float32 if is_wide else dtype)
        # GCC evaluates a call's arguments from the last, and the order decides which blocks they get.
        return [cast(it) for it in reversed(args)][::-1], {key: cast(it) for key, it in kwargs.items()}

    def _as(self, dtype: Any, value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return [self._as(dtype, it) for it in value]
        if not _is_eligible(value) or value.dtype is dtype:
            return value
        is_weight = value.dtype is torch.float32 and value.requires_grad and value.is_leaf and not value._is_view()
        if not is_weight or not torch.is_autocast_cache_enabled() or torch.is_inference_mode_enabled():
            return value.to(dtype)
        if id(value) not in self.casts or (torch.is_grad_enabled() and not self.casts[id(value)][1].requires_grad):
            self.casts[id(value)] = value, value.to(dtype)
        return self.casts[id(value)][1]


def _is_eligible(value: Any) -> bool:
    is_float = isinstance(value, torch.Tensor) and value.is_floating_point() and value.dtype is not torch.float64
    return is_float and place_of(value) >= 0


def _with_float32_result(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    position = [it.name for it in op._schema.arguments].index("dtype")
    is_open = len(args) <= position and kwargs.get("dtype") is None
    return {**kwargs, "dtype": torch.float32} if is_open and _is_eligible(args[0]) else kwargs


def _kernel(name: str, op: Any) -> Callable[..., Any]:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            return _active[-1].call(name, op, args, kwargs)

    return kernel


@functools.lru_cache(maxsize=None)
def _register() -> tuple[Any, Any]:
    """The registrations last as long as what this returns."""
    others, ours = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, _KEY_NAME)
    for name in (*LOWERED, *RAISED, *GIVING_FLOAT32, *WIDENED, *recurrent.LAYERS, "dropout"):
        packet, _, overload = name.partition(".")
        op = getattr(getattr(aten, packet, None), overload or "default", None)
        is_cast_here = op is not None and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "AutocastCUDA")
        if is_cast_here or name in (*recurrent.LAYERS, "dropout"):
            ours.impl(op, _kernel(name, op), _KEY_NAME)
    return others, ours
