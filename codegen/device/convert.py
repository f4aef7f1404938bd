"""Conversions between storage bits and the values that kernels compute with.

Storage travels as 32-bit words, packed little-endian. `software` stands for a GPU without FP8 instructions.
`cute_fp8.rounding` gives the same bits in torch.
"""

from collections.abc import Sequence

from cutlass import Boolean, Float32, Float64, Int32, Int64, Uint16, Uint32, Uint64

from codegen.device.control import Value, ptx, select
from codegen.formats.facts import HASH_MULTIPLIERS, MINIFLOATS, Fnuz, Format, Minifloat, roundings
from codegen.ir import Cast
from mma_support import DType

_INFINITY = 0x7F800000
_MAGNITUDE = 0x7FFFFFFF  # also the NaN that the hardware gives
_PAIRS = {DType.E4M3: "e4m3x2", DType.E5M2: "e5m2x2", DType.F16: "f16x2", DType.BF16: "bf16x2"}


def encode(values: Sequence[Value], cast: Cast, software: bool, random: Sequence[Uint32] | None = None) -> list[Uint32]:
    """The storage bits of `values`. Stochastic rounding takes one word of `random_bits` for each.

    Floats saturate on the way to integers, and integers wrap.
    """
    dtype: Format = cast.dtype
    rounding = cast.rounding or roundings(dtype)[0]
    if dtype in MINIFLOATS:
        floats = [_odd_float(value) if isinstance(value, Float64) else _float(value) for value in values]
        form, noise = MINIFLOATS[dtype], random or [None] * len(floats)
        if dtype in _PAIRS and not software and rounding == "nearest":
            return _fp8_by_hardware(floats, cast)
        if dtype in _PAIRS and not software and cast.saturate:  # the instruction then has nothing left to round
            sums = [_round_to_grid(x, form, rounding, r) for x, r in zip(floats, noise, strict=True)]
            rounded = [_signed(total - offset, x) for (offset, total), x in zip(sums, floats, strict=True)]
            return _fp8_by_hardware(rounded, cast)
        return _pack([_fp8(x, form, cast.saturate, rounding, r) for x, r in zip(floats, noise, strict=True)], 8)
    if dtype is DType.E8M0:
        return _pack([_e8m0(_odd_float(value), cast.saturate, rounding) for value in values], 8)
    if dtype in _PAIRS:
        text = f"cvt.rn.{_PAIRS[cast.dtype]}.f32 $0, $2, $1;"
        return [_one(Uint32, text, *pair) for pair in _runs([_float(value) for value in values], 2)]
    fields = [_field(value, cast.dtype, rounding) for value in values]
    if dtype.bytes == 8:
        return [Uint32(half) for field in fields for half in (field, field >> 32)]
    return _pack(fields, cast.dtype.bits)


def decode(words: Sequence[Uint32], dtype: Format, count: int, software: bool, exact: bool = False) -> list[Value]:
    """The first `count` values in `words`, as `held_as(dtype)`. With `exact`, F64 and U64 keep their own types."""
    if dtype in (DType.E4M3, DType.E5M2):
        assert isinstance(dtype, DType)
        pairs = [words[i // 2] >> 16 if i % 2 else words[i // 2] for i in range((count + 1) // 2)]
        return decode([widen(pair, dtype, DType.F16, software, True) for pair in pairs], DType.F16, count, software)
    if dtype.bytes == 8:
        longs = [Uint64(words[2 * i]) | Uint64(words[2 * i + 1]) << 32 for i in range(count)]
        if dtype is DType.F64:
            return [long.bitcast(Float64) if exact else Float32(long.bitcast(Float64)) for long in longs]
        return [long if exact and dtype is DType.U64 else Int64(long) for long in longs]
    return [_value(words[i * dtype.bytes // 4], i * dtype.bytes % 4 * 8, dtype) for i in range(count)]


def widen(pair: Uint32, source: DType, target: DType, software: bool, signed_zero: bool = False) -> Uint32:
    """The two 8-bit codes in the low 16 bits of `pair`, or the two I4 that are all of it, as packed F16 or BF16.

    Keeping the sign of a zero can cost one more instruction, and no sum needs it.
    """
    half = target is DType.F16
    if source is DType.E5M2 and half:
        return _permute(pair, 0, 0x1404)
    if source is DType.E4M3 and half and not software:
        return _one(Uint32, "cvt.rn.f16x2.e4m3x2 $0, $1;", Uint16(pair))
    if source.is_float:
        return _widen_float(pair, source, target, signed_zero)
    one, no_addend = _twice(0x3C00 if half else 0x3F80), _twice(0x8000)
    if (
        source is DType.I4
    ):  # with its sign flipped, a nibble under the exponent of 1024 or 128 adds 8 more than its value
        offset = 0x6408 if half else 0x4308
        biased = _one(Uint32, "lop3.b32 $0, $1, $2, $3, 0x6A;", pair * 0x1001, _twice(0xF), _twice(offset))
        return _fma(biased, one, _twice(0x8000 | offset), target)
    if half:  # a byte under the exponent of 1024 reads as 1024 plus the byte
        biased, offset = (pair ^ 0x8080, 0xE480) if source is DType.I8 else (pair, 0xE400)
        return _fma(_permute(biased, 0x64, 0x4140), one, _twice(offset), target)
    spread = _permute(pair, 0, 0x4140)
    if source is DType.U8:  # a bare byte reads as that many times 2^-133
        return _fma(_fma(spread, _twice(0x7F00), no_addend, target), _twice(0x4280), no_addend, target)
    # 128 plus the low seven bits, less 128 or 256 according to the sign bit.
    low, high = (
        _one(Uint32, "lop3.b32 $0, $1, $2, $3, 0xEA;", spread, _twice(mask), _twice(exponent))
        for mask, exponent in ((0x7F, 0x4300), (0x80, 0xC300))
    )
    return _fma(low, one, high, target)


def random_bits(seed: Int64, position: Int64) -> Uint32:
    """A hash, so that an element's noise does not depend on which thread rounds it."""
    first, second, third = map(Uint32, HASH_MULTIPLIERS)

    def mix(word: Uint32, key: Value) -> Uint32:
        word = (word ^ word >> 16) * second
        word = (word ^ word >> 13 ^ key) * third
        return word ^ word >> 16

    key = mix(Uint32(seed) + first, Uint32(seed >> 32))
    return mix(Uint32(position) * first + Uint32(position >> 32) * third + key, mix(key, Uint32(seed)))


def larger_magnitudes(a: Uint32, b: Uint32, dtype: Format, software: bool) -> Uint32:
    """The larger magnitude in each field of two words of F32, F16 or BF16, or NaN. A 16-bit result may be negative."""
    kind = "f32" if dtype is DType.F32 else "f16x2" if dtype is DType.F16 else "bf16x2"
    if dtype is not DType.F32 and not software:  # sm_80 lacks this instruction too
        return _one(Uint32, f"max.NaN.xorsign.abs.{kind} $0, $1, $2;", a, b)
    return _one(Uint32, f"{{.reg .b32 a, b; abs.{kind} a, $1; abs.{kind} b, $2; max.NaN.{kind} $0, a, b;}}", a, b)


def _one(kind: type, text: str, *arguments: Value) -> Value:
    return ptx(text, *arguments, returns=(kind,), pure=True)[0]


def _twice(half: int) -> Uint32:
    return Uint32(half * 0x10001)


def _permute(a: Uint32, b: Value, selector: int) -> Uint32:
    return _one(Uint32, f"prmt.b32 $0, $1, $2, {selector:#x};", a, Uint32(b))


def _fma(a: Uint32, b: Uint32, c: Uint32, dtype: DType) -> Uint32:
    return _one(Uint32, f"fma.rn.{_PAIRS[dtype]} $0, $1, $2, $3;", a, b, c)


def _widen_float(pair: Uint32, source: DType, target: DType, signed_zero: bool) -> Uint32:
    """Moves the fields into place, subnormals included, and corrects the exponent's bias by multiplying."""
    form = MINIFLOATS[source]
    mantissa_bits, bias = (10, 15) if target is DType.F16 else (7, 127)
    shift = mantissa_bits - form.mantissa_bits
    fields = _permute(pair, 0, 0x9180) << shift & _twice(0x8000 | 0x7F << shift)  # the permute extends the signs
    text = "{.reg .b32 a; abs.f16x2 a, $1; set.ge.u32.f16x2 $0, a, $2;}"
    special = _one(Uint32, text, fields, _twice(form.largest_code + 1 << shift))
    factor = _twice(2 * bias - form.bias << mantissa_bits)
    if form.has_infinity:
        return _fma(fields | special & _twice(0x7000), factor, _twice(0x8000), target)
    # The mask reads as NaN or +0. Negated, it can be added without losing the sign of a zero.
    return _fma(
        fields, factor, _one(Uint32, f"neg.{_PAIRS[target]} $0, $1;", special) if signed_zero else special, target
    )


def _runs(floats: Sequence[Float32], length: int) -> list[Sequence[Float32]]:
    padded = [*floats, *[Float32(0)] * (-len(floats) % length)]
    return [padded[start : start + length] for start in range(0, len(padded), length)]


def _pack(fields: Sequence[Uint32], bits: int) -> list[Uint32]:
    words: list[Uint32] = []
    for i, field in enumerate(fields):
        shift = i * bits % 32
        words.append(words.pop() | field << shift if shift else field)
    return words


def _float(value: Value) -> Float32:
    return select(value, Float32(1), 0) if isinstance(value, Boolean) else Float32(value)


def _magnitude(x: Float32) -> Uint32:
    return x.bitcast(Uint32) & _MAGNITUDE


def _odd_float(value: Value) -> Float32:
    """Narrows to FP32, setting the last bit if any was lost, so that a second rounding is still correct."""
    if isinstance(value, Float32 | Boolean):
        return _float(value)
    if isinstance(value, Int64 | Uint64):
        top, sticky = value >> 11, select((value & 0x7FF) == 0, type(value)(0), 1)
        value = select(abs(Float64(value)) < 2.0**53, value, (top | sticky) << 11)
    wide = Float64(value)
    near = Float32(wide)
    toward_zero = near.bitcast(Uint32) - select(abs(Float64(near)) > abs(wide), Uint32(1), 0)
    return select(Float64(near) == wide, near, (toward_zero | 1).bitcast(Float32))


def _fp8_by_hardware(floats: Sequence[Float32], cast: Cast) -> list[Uint32]:
    form, convert = MINIFLOATS[cast.dtype], f"cvt.rn.satfinite.{_PAIRS[cast.dtype]}.f32"
    text = f"{{.reg .b16 a, b; {convert} a, $2, $1; {convert} b, $4, $3; mov.b32 $0, {{a, b}};}}"
    words = [_one(Uint32, text, *run) for run in _runs(floats, 4)]
    if not cast.saturate:
        tie = (form.magnitude(form.largest_code) + form.magnitude(form.largest_code + 1)) / 2
        for i, x in enumerate(floats):
            overflows = abs(x) >= tie if form.largest_code % 2 else abs(x) > tie
            words[i // 4] = select(overflows, words[i // 4] + (1 << i % 4 * 8), words[i // 4])
    return words


def _round_to_grid(x: Float32, form: Minifloat, rounding: str, random: Uint32 | None) -> tuple[Float32, Float32]:
    """A power of two whose last bit is worth one step of the format near x, and its sum with |x|.

    The addition does the rounding, and leaves the number of steps in the sum's low bits.
    """
    ceiling, lowest = Float32(form.magnitude(form.largest_code + 1)), Float32(2.0 ** (1 - form.bias))
    magnitude = _one(Float32, "min.NaN.f32 $0, $1, $2;", abs(x), ceiling)
    binade = (_one(Float32, "max.f32 $0, $1, $2;", magnitude, lowest).bitcast(Uint32) & _INFINITY).bitcast(Float32)
    offset = binade * 2.0 ** (23 - form.mantissa_bits)
    if rounding == "up":
        return offset, abs(_one(Float32, "add.rp.f32 $0, $1, $2;", _signed(magnitude, x), _signed(offset, x)))
    if random is not None:
        step = 2.0**-form.mantissa_bits
        noise = (random >> 9 | Float32(step).bitcast(Uint32)).bitcast(Float32) - step  # uniform in [0, step)
        magnitude = _one(Float32, "fma.rz.f32 $0, $1, $2, $3;", noise, binade, magnitude)
    return offset, _one(Float32, f"add.{'rn' if rounding == 'nearest' else 'rz'}.f32 $0, $1, $2;", magnitude, offset)


def _signed(magnitude: Float32, sign: Float32) -> Float32:
    return _one(Float32, "copysign.f32 $0, $1, $2;", sign, magnitude)


def _fp8(x: Float32, form: Minifloat, saturate: bool, rounding: str, random: Uint32 | None) -> Uint32:
    magnitude, sign = _magnitude(x), x.bitcast(Uint32) >> 24 & 0x80
    offset, total = (part.bitcast(Uint32) for part in _round_to_grid(x, form, rounding, random))
    first_binade = 128 - form.bias + 23 - form.mantissa_bits << form.mantissa_bits
    code = total - offset + (offset >> 23 - form.mantissa_bits) - first_binade
    capped = select(code > form.largest_code, Uint32(form.largest_code), code)
    if saturate:
        code = capped
    elif rounding in ("zero", "up"):  # a finite value that rounds toward zero cannot overflow
        finite = magnitude < _INFINITY
        code = select(finite if rounding == "zero" else finite & (sign != 0), capped, code)
    signed = code | sign if form.has_negative_zero else select(code == 0, code, code | sign)
    return select(magnitude > _INFINITY, Uint32(form.nan_code), signed)


def _e8m0(x: Float32, saturate: bool, rounding: str) -> Uint32:
    magnitude = _magnitude(x)
    code = magnitude >> 23
    if rounding == "up":  # code 0 is 2^-127, half way up FP32's subnormals
        code = select(magnitude > 0x400000, magnitude + 0x7FFFFF >> 23, 0)
    if saturate:
        code = select(code > 0xFE, Uint32(0xFE), code)
    return select(magnitude > _INFINITY, Uint32(0xFF), code)


def _field(value: Value, dtype: DType, rounding: str) -> Value:
    """The bits of an F32, an F64, an integer or a bool, with zeros above them."""
    if dtype is DType.F32:
        return _float(value).bitcast(Uint32)
    if dtype is DType.F64:
        return Float64(_float(value) if isinstance(value, Boolean) else value).bitcast(Uint64)
    kind = Uint64 if dtype.bits == 64 else Uint32
    if isinstance(value, Boolean):
        return select(value, kind(1), 0)
    if dtype is DType.BOOL:
        return select(value == type(value)(0), Uint32(0), 1)
    if isinstance(value, Float32):
        mode = {"zero": "rzi", "nearest": "rni", "up": "rpi"}[rounding]
        value = _one(kind, f"cvt.{mode}.{'u' if dtype.name[0] == 'U' else 's'}{dtype.bits}.f32 $0, $1;", value)
    return kind(Int64(value)) if dtype.bits >= 32 else Uint32(value) & (1 << dtype.bits) - 1


def _value(word: Uint32, shift: int, dtype: Format) -> Value:
    """The value whose field starts at bit `shift`."""
    bits = dtype.bytes * 8
    if dtype is DType.BF16:
        return (word & Uint32(0xFFFF0000) if shift else word << 16).bitcast(Float32)
    if dtype is DType.F16:
        return _one(Float32, f"{{.reg .b16 h0, h16; mov.b32 {{h0, h16}}, $1; cvt.f32.f16 $0, h{shift};}}", word)
    if dtype in (DType.I8, DType.I16, DType.I32):
        return Int32(word << 32 - bits - shift) >> 32 - bits
    field = word >> shift & Uint32((1 << bits) - 1)
    if isinstance(dtype, Fnuz):
        form = MINIFLOATS[dtype]
        fields = (field & 0x80) << 24 | (field & 0x7F) << 23 - form.mantissa_bits
        return select(field == form.nan_code, Uint32(_MAGNITUDE), fields).bitcast(Float32) * 2.0 ** (127 - form.bias)
    if dtype is DType.E8M0:  # code 0 is a subnormal, and the last code an infinity that times zero gives NaN
        power = _one(Uint32, "max.u32 $0, $1, 0x400000;", field << 23).bitcast(Float32)
        return _one(Float32, "fma.rn.f32 $0, $1, 0f00000000, $1;", power)
    if dtype is DType.F32:
        return field.bitcast(Float32)
    return field != 0 if dtype is DType.BOOL else Int64(field) if dtype is DType.U32 else Int32(field)
