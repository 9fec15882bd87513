"""Finding a device by its name or from an array, and new arrays on one."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from packedarray_kernels.core.device import Device, Form, View
from packedarray_kernels.core.layout import MAX_BITS, Shape, dense_strides
from packedarray_kernels.cpu import DEVICE as CPU

from ._extras import require
from ._layout import checked_shape

__all__ = ["CPU", "allocate", "cuda", "device_of", "is_device_array", "named", "view_of"]


@functools.cache
def cuda() -> Device:
    """The CUDA back end, or an error that says whether the extra or the GPU is missing."""
    module = require("packedarray_kernels.cuda", extra="cuda")
    module.require()
    device: Device = module.DEVICE
    return device


def named(device: object) -> Device:
    name = device if device == "cpu" else str(device).strip().lower()
    if name not in ("cpu", "cuda"):
        raise ValueError(f"device must be 'cpu' or 'cuda', not {device!r}")
    return CPU if name == "cpu" else cuda()


def is_device_array(x: object) -> bool:
    return not isinstance(x, np.ndarray) and hasattr(x, "__cuda_array_interface__")


def device_of(array: object) -> Device:
    return array.form.device if isinstance(array, View) else cuda() if is_device_array(array) else CPU


def view_of(array: Any) -> View:
    """A view as it is, or the elements of an ordinary array on any device."""
    return array if isinstance(array, View) else device_of(array).view_of(array)


def allocate(shape: Shape, form: Form, zeroed: bool = False) -> View:
    """A new dense array, whose lengths are not negative. Its padding is zero."""
    bits = form.element.bits
    if not 0 < (bit_count := math.prod(shape) * bits) < MAX_BITS:
        checked_shape(shape, bits)
    strides = (bits,) if len(shape) == 1 else dense_strides(shape, bits)
    return View(form.device.allocate(bit_count, zeroed), form, shape, strides)
