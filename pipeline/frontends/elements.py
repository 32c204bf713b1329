"""The element types that a module's inputs and outputs may have."""

import ml_dtypes
import numpy as np

# MLIR's name for each NumPy type, with the sign that integers have before they are lowered.
ELEMENT_TYPES: dict[np.dtype, str] = {
    np.dtype(np.bool_): "i1",
    **{np.dtype(f"int{bits}"): f"si{bits}" for bits in (8, 16, 32, 64)},
    **{np.dtype(f"uint{bits}"): f"ui{bits}" for bits in (8, 16, 32, 64)},
    **{np.dtype(f"float{bits}"): f"f{bits}" for bits in (16, 32, 64)},
    np.dtype(ml_dtypes.bfloat16): "bf16",
}
