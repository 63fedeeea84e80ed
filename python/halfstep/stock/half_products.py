"""Matrix products in 16 bits on processors that have no instructions for them.

PyTorch's own are then up to 30 times slower than FP32. These widen their inputs, multiply in FP32
and round the result once, which is what the instructions and the native engine do.
"""

import functools
import warnings
from typing import Any

import torch

PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")


def _multiply(kernel: Any, slow: list[torch.dtype], keys: Any, *inputs: Any, **options: Any) -> Any:
    if (dtype := inputs[0].dtype) not in slow or any(one.dtype != dtype for one in inputs):
        return kernel.call_boxed(keys, *inputs, **options)
    return kernel.call_boxed(keys, *(one.float() for one in inputs), **options).to(dtype)


def speed_up_products(recipe: str) -> Any:
    """Returns what keeps them in place for as long as it lasts, or None if `recipe` needs none."""
    onednn = torch.ops.mkldnn if torch.backends.mkldnn.is_available() else None
    if recipe == "bf16":
        slow = [] if onednn and onednn._is_mkldnn_bf16_supported() else [torch.bfloat16]
    else:
        slow = (
            []
            if recipe == "fp32" or (onednn and onednn._is_mkldnn_fp16_supported())
            else [torch.float16]
        )
    if not slow:
        return None
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That a kernel is overridden.
        for name in PRODUCTS:
            kernel = torch.library.get_kernel(f"aten::{name}", "CPU")
            library.impl(name, functools.partial(_multiply, kernel, slow), "CPU", with_keyset=True)
    return library
