"""What the language refuses, it refuses at the user's line, with the cause, before anything is written."""

import itertools
import linecache
import re

import pytest
import torch
from reference import E4M3, random_data

import cute_fp8 as cf
import cute_fp8.language as cl

UNSUPPORTED = cf.BackendUnsupported
_TEMPLATE = """
def body(x, w, v, rows, out):
    for i, j in cl.tile(out.size(), block_size={blocks}):  # outer
        acc = cl.zeros([i, j])
        for k in cl.tile(x.size(1), block_size={block}):  # inner
            {update}
        {finish}
"""
_PARTS = {"blocks": None, "block": None, "update": "acc = acc + x[i, k] @ w[k, j]", "finish": "out[i, j] = acc"}
_SERIAL = itertools.count()


def case(kind, message, at=None, **parts):
    """`at` is text on the line that the error must name: by default the last part that is given."""
    return pytest.param(kind, message, at or list(parts.values())[-1], parts, id=re.sub(r"\W+", "_", message))


CASES = [
    case(UNSUPPORTED, "cannot branch", finish="out[i, j] = acc if acc > 0 else -acc"),
    case(UNSUPPORTED, "torch.maximum for `max`", finish="out[i, j] = max(acc, 0)"),
    case(UNSUPPORTED, "no `break`", update="acc = acc + x[i, k] @ w[k, j]; break"),
    case(UNSUPPORTED, "`return`", finish="out[i, j] = acc; return"),
    case(UNSUPPORTED, "no `cumsum`", finish="out[i, j] = torch.cumsum(acc, 1)"),
    case(UNSUPPORTED, "no `atomic_add`", finish="cl.atomic_add(out, [i, j], acc)"),
    case(UNSUPPORTED, "no `cumsum`", finish="out[i, j] = acc.cumsum(-1)"),
    case(UNSUPPORTED, "does not take these arguments", finish="out[i, j] = torch.round(acc, decimals=2)"),
    case(UNSUPPORTED, "gather", update="acc = acc + x[rows[i], k] @ w[k, j]"),
    case(UNSUPPORTED, "is a gather", finish="out[i, j] = acc * v[j.index % 4]"),
    case(UNSUPPORTED, "Scale the product instead", update="acc = acc + (x[i, k] * 2) @ w[k, j]"),
    case(UNSUPPORTED, "straight from memory", update="acc = acc + x[i, k].to(torch.float8_e5m2) @ w[k, j]"),
    case(UNSUPPORTED, "depends on how K is cut", "# inner", update="acc = acc * 0.5 + x[i, k] @ w[k, j]"),
    case(UNSUPPORTED, "more than add products", "# inner", update="acc = acc + x[i, k] @ w[k, j] + v[j]"),
    case(UNSUPPORTED, "float32 accumulators", "# inner", update="acc = (acc + x[i, k] @ w[k, j]).half().float()"),
    case(UNSUPPORTED, "pass block_size= to its", "# inner", update="acc = acc + acc + x[i, k] @ w[k, j]"),
    case(UNSUPPORTED, "tile's size, which is not fixed", update="acc = acc + x[i, k] @ w[k, j] * v[k.id]"),
    case(UNSUPPORTED, "would depend on the tile's size", finish="out[i, j] = acc / acc.amax(1, keepdim=True)"),
    case(UNSUPPORTED, "only be a dot's operands", "# inner", block=32, update="acc = acc + cl.full([i, j], x[i, k])"),
    case(UNSUPPORTED, "only cl.dot sums", block=32, update="acc = acc + x[i, k].float().sum(1, keepdim=True)"),
    case(UNSUPPORTED, "cannot use a reduction", blocks=32, block=32, update="acc = acc + acc.amax(1, keepdim=True)"),
    case(UNSUPPORTED, "also gives indices", blocks=32, finish="out[i, j] = acc.max(1)"),
    case(UNSUPPORTED, "only accumulators outlive", "out[i, j] = acc", update="acc = x[i, k] @ w[k, j]"),
    case(UNSUPPORTED, "K loop cannot store", finish="pass", update="out[i, j] += x[i, k] @ w[k, j]"),
    case(UNSUPPORTED, "`count` changes", "# inner", update="count = locals().get('count', 0) + 1"),
    case(UNSUPPORTED, "only with `:` and None", finish="out[i, j] = acc[:, :4]"),
    case(UNSUPPORTED, "cannot be assigned", finish="acc[acc > 0] = 0"),
    case(UNSUPPORTED, "cannot span a dimension", finish="out[i, :] = 0"),
    case(UNSUPPORTED, "works on whole tensors", finish="out[i, j] = acc * v.exp()[j]"),
    case(UNSUPPORTED, "index it with tiles", finish="out[i, j] = cl.full([i, j], v)"),
    case(UNSUPPORTED, "compute in float32", finish="out[i, j] = acc.double()"),
    case(UNSUPPORTED, "lists tiles and ones", finish="out[i, j] = cl.zeros([i, 64])"),
    case(UNSUPPORTED, "cannot see a tensor's data", finish="out[i, j] = acc * v.tolist()[0]"),
    case(ValueError, "do not broadcast", finish="out[i, j] = acc * v[i]"),
    case(ValueError, "cannot be multiplied", update="acc = acc + x[i, k] @ w[j, k]"),
    case(ValueError, "is indexed from 1 to 64", finish="out[i, j] = acc + v[j.index + 1]"),
    case(ValueError, "is indexed from -1 to 62", finish="out[i, j] = acc + v[j.index - 1]"),
    case(ValueError, "index 64 is out of range", finish="out[i, j] = acc + w[64, j]"),
    case(ValueError, "cannot be broadcast", update="acc = acc + x[:, :1][i, k] @ w[k, j]"),
    case(ValueError, "different values would be written", finish="out[i, j.index // 2] = acc"),
    case(ValueError, "cannot be stored", finish="v[j] = acc"),
    case(ValueError, "its elements overlap", finish="v.expand(64, 64)[i, j] = acc"),
    case(ValueError, "is written, and overlaps `out`", finish="out[i, j] = acc + out[j, i].T"),
    case(ValueError, "`x` is written", finish="x[i, j] = acc"),
    case(ValueError, "needs a seed", finish="out[i, j] = cl.cast(acc, x.dtype, rounding='stochastic')"),
]


@pytest.mark.parametrize(("kind", "message", "at", "parts"), CASES)
def test_a_refusal_names_the_line_and_the_cause(kind, message, at, parts):
    source, file = _TEMPLATE.format(**_PARTS | parts), f"<kernel {next(_SERIAL)}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    namespace = {"cl": cl, "torch": torch}
    exec(compile(source, file, "exec"), namespace)
    (x, w), out = random_data((2, 64, 64), E4M3), torch.ones(64, 64)
    with pytest.raises(kind, match=re.escape(message)) as raised:
        cf.kernel(namespace["body"])(x, w, torch.ones(64), torch.arange(64), out)
    assert at in str(raised.value).splitlines()[-1]
    assert (out == 1).all()


def copy(x, out):
    for i, j in cl.tile(x.shape):
        out[i, j] = x[i, j] * 2


def test_output_tiles_cannot_depend_on_each_other():
    @cf.kernel
    def running(x, out):
        for i in cl.tile(x.size(0)):
            total = cl.zeros([i, 1])
            for j in cl.tile(x.size(1)):
                total = total + x[i, j]
                out[i, j] = total

    with pytest.raises(UNSUPPORTED, match="run in parallel"):
        running(*torch.ones(2, 4, 4))


def test_values_that_lag_behind_the_loop_are_refused():
    @cf.kernel
    def lagging(x, out):
        for i, j in cl.tile(out.shape):
            a = b = c = cl.zeros([i, j])
            for k in cl.tile(x.size(1), block_size=32):
                a, b, c = b, c, a + x[i, k] @ x[j, k].T
            out[i, j] = c

    with pytest.raises(UNSUPPORTED, match="changes from one tile to the next"):
        lagging(random_data((4, 128)), torch.ones(4, 4))


def test_overlap_is_checked_at_every_call(device):
    kernel, memory = cf.kernel(copy), torch.ones(9, 128, device=device)
    kernel(memory[:8, :64], memory[:8, 64:])
    kernel(memory[:8, :64], memory[:8, :64])
    assert (memory[:8] == 2).all()
    for out in (memory[1:, :64], memory[:8, 4:68]):
        with pytest.raises(ValueError, match="overlaps"):
            kernel(memory[:8, :64], out)
    assert (memory[:8] == 2).all()


def test_tensors_must_share_a_device(device):
    with pytest.raises(ValueError, match=f"`x` is on {device.type}.* and `out` is on meta"):
        cf.kernel(copy)(torch.ones(4, 4, device=device), torch.ones(4, 4, device="meta"))


def test_operands_must_agree_on_k():
    @cf.kernel
    def matmul(x, w, out):
        for i, j in cl.tile(out.shape):
            acc = cl.zeros([i, j])
            for k in cl.tile(x.size(1)):
                acc += x[i, k] @ w[k, j]
            out[i, j] = acc

    for k in (32, 96):
        with pytest.raises(ValueError, match=rf"`w` has shape \({k}, 4\)"):
            matmul(random_data((4, 64)), random_data((k, 4)), torch.ones(4, 4))


def test_misuse_of_the_decorator():
    with pytest.raises(UNSUPPORTED, match="no back end 'triton'"):
        cf.kernel(backend="triton")(copy)
    with pytest.raises(TypeError, match="config must be"):
        cf.kernel(config={"tile_m": 64})(copy)
    with pytest.raises(RuntimeError, match="only inside a function that is decorated"):
        copy(*torch.ones(2, 4, 4))
    with pytest.raises(UNSUPPORTED, match="cannot call another"):
        cf.kernel(lambda x, out: cf.kernel(copy).trace((x, out), {}))(*torch.ones(2, 4, 4))
    with pytest.raises(UNSUPPORTED, match="fnuz"):
        cf.kernel(copy)(torch.ones(4, 4).to(torch.float8_e4m3fnuz), torch.ones(4, 4))
    with pytest.raises(ValueError, match="needs CUDA tensors"):
        cf.kernel(copy).autotune(*torch.ones(2, 4, 4))
