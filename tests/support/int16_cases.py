"""Small TFLite models with int16 activations, drawn as those of 8 bits are."""

import numpy as np

from support import quantized_cases
from support.operands import Input
from support.tflite_models import Scaled, options, single_operator


class Draw16(quantized_cases.Draw):
    """Symmetric int16 operands, with the real range that 8-bit ones have."""

    def __init__(self, seed):
        super().__init__("int16", seed)

    def scaled(self, value, typical=0.05):
        return Scaled(value, self.scale(typical / 256))

    def values(self, *shape):
        return self.random.integers(-(2**15), 2**15, shape).astype(np.int16)

    def every(self, *shape):
        """One axis holds each of the values. More would be too many, so those are drawn."""
        if len(shape) > 1:
            return self.input(*shape)
        return self.scaled(Input(np.arange(-(2**15), 2**15).astype(np.int16)))

    def weights(self, x, shape, axis=0, *, per_channel=False, given=False):
        narrow = quantized_cases.Draw("int8", self.seed)
        weights, bias = narrow.weights(x, shape, axis, per_channel=per_channel, given=given)
        return weights, Scaled(bias.value.astype(np.int64) * 256, bias.scale)


def _curve(kind, d):
    x = Scaled(d.every(2**16).value, d.scale(2**-12))
    return single_operator(kind, x, dtype=Scaled("int16", 2**-15))


def _softmax(d):
    x, table = d.input(400, [10, 1, 3, 300][d.seed % 4]), options("Softmax", beta=1 + d.seed / 7)
    return single_operator("SOFTMAX", x, table=table, dtype=Scaled("int16", 2**-15))


def _long_sum(d):
    """It passes 32 bits."""
    x = Scaled(Input(np.full((1, 2000), 32000 - d.seed, np.int16)), 1e-4)
    weights, bias = (
        Scaled(np.full((2, 2000), 120, np.int8), 0.01),
        Scaled(np.int64([0, 2**33]), 1e-6),
    )
    table, result = options("FullyConnected"), Scaled("int16", 1.0)
    return single_operator("FULLY_CONNECTED", x, weights, bias, table=table, dtype=result)


def _from_bytes(d):
    x = quantized_cases.Draw("int8", d.seed).every(256)
    return single_operator("QUANTIZE", x, dtype=d.result())


def _like_int8(kinds):
    shared = quantized_cases.CASES.items()
    return {key[:2]: build for key, build in shared if key[0] in kinds.split() and key[2] == "int8"}


CASES = {
    **_like_int8("""
        ADD AVERAGE_POOL_2D CONCATENATION CONV_2D DEPTHWISE_CONV_2D DEQUANTIZE FULLY_CONNECTED
        LEAKY_RELU MAXIMUM MAX_POOL_2D MEAN MUL PAD QUANTIZE RELU RELU6 RESHAPE SUB TRANSPOSE_CONV
    """),
    ("FULLY_CONNECTED", "long"): _long_sum,
    ("LOGISTIC", ""): lambda d: _curve("LOGISTIC", d),
    ("QUANTIZE", "from int8"): _from_bytes,
    ("SOFTMAX", ""): _softmax,
    ("TANH", ""): lambda d: _curve("TANH", d),
}
del CASES["QUANTIZE", "to uint8"], CASES["DEQUANTIZE", "per channel"]  # LiteRT lacks them.
