"""The kernels that cast, quantize, dequantize and transpose, and the facts about the 8-bit formats."""
