"""What other libraries look for on an array or a dtype. Importing this attaches it, so nothing below names them."""

from __future__ import annotations

from .._array import PackedArray
from .._dtypes import DType
from .._planning import operands
from . import foreign, hooks, numba_watch
from .numpy import functions, namespace, ufuncs

operands.adapters.append(foreign.adopt)
numba_watch.watch()

for _owner, _name, _value in [
    (PackedArray, "__array_ufunc__", ufuncs.array_ufunc),
    (PackedArray, "__array_function__", functions.array_function),
    (PackedArray, "__array_namespace__", namespace.array_namespace),
    (PackedArray, "__arrow_array__", hooks.arrow_array),
    (PackedArray, "__bool__", hooks.truth),
    *[(PackedArray, name, hooks.times) for name in ("matvec", "matmat")],
    *[(PackedArray, name, hooks.transpose_times) for name in ("rmatvec", "rmatmat")],
    (PackedArray, "_numba_type_", property(hooks.numba_type)),
    (PackedArray, "_meta", property(hooks.dask_meta)),
    (DType, "__dask_tokenize__", hooks.dask_token),
]:
    setattr(_owner, _name, _value)
