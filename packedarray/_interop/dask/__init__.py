"""Making Dask right for packed chunks. Importing this package patches `dask.array`.

Dask turns every dtype into NumPy's, so it takes the int4 result of ``d + d`` for int8. It then skips
``astype("int8")``, and later arithmetic wraps at 4 bits. It has no hook for this. So the patches keep one
invariant, on which Dask's own logic is right: **every chunk is of the type that the array's meta says**.

They are loaded when Dask first looks at a PackedArray or a DType, and change nothing for other arrays.
"""

from .patches import install

install()
