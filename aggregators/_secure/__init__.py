"""The arithmetic of secure aggregation."""

from ._factories import SecureModularSumFactory, SecureSumFactory
from ._quantized import secure_quantized_sum

__all__ = ["SecureModularSumFactory", "SecureSumFactory", "secure_quantized_sum"]
