"""Which kernels of a captured graph are launched early. The driver's part is played by a counter."""

import pytest
import torch

from cute_fp8 import overlap


class Capture:
    def __init__(self):
        self.nodes, self.number, self.flags = {}, 1, []

    def frontier(self, stream):
        return (self.number, self.nodes.get(stream, 0)) if self.number else ()

    def foreign_kernel(self, stream=1):
        self.nodes[stream] = self.nodes.get(stream, 0) + 1

    def entry(self, early, stream):
        self.flags.append(early)
        self.foreign_kernel(stream)

    def launch(self, written, weights=None, stream=1):
        overlap.launch_in_graph(self.entry, (), stream, [written], None if weights is None else [weights])
        return self.flags[-1]


@pytest.fixture
def capture(monkeypatch):
    made = Capture()
    monkeypatch.setattr(overlap, "_frontier", made.frontier)
    monkeypatch.setattr(overlap, "_last", {})
    return made


X, Y, W = torch.empty(64), torch.empty(64), torch.empty(64)


def test_a_chain_of_layers_overlaps_after_its_first_kernel(capture):
    for _ in range(2):
        capture.launch(X)
        capture.launch(Y, weights=W)
    assert capture.flags == [0, 1, 1, 1]


def test_a_gemm_waits_for_whatever_writes_its_weights(capture):
    capture.launch(W[:8])
    assert not capture.launch(Y, weights=W[32:])  # another view of the same storage
    assert not capture.launch(X, weights=Y)
    assert capture.launch(Y, weights=W)


def test_a_gemm_may_still_run_behind_an_early_conversion(capture):
    capture.launch(Y, weights=W)
    assert capture.launch(X)
    assert not capture.launch(X, weights=Y)


def test_a_conversion_waits_for_a_conversion(capture):
    capture.launch(W)
    assert not capture.launch(X)
    assert capture.launch(Y, weights=W)


def test_nothing_is_early_after_a_foreign_kernel(capture):
    capture.launch(X)
    capture.foreign_kernel()
    assert not capture.launch(Y, weights=W)


@pytest.mark.parametrize("number", [2, None], ids=["another capture", "a failed query"])
def test_nothing_is_early_in_an_unknown_capture(capture, number):
    capture.launch(X)
    capture.number = number
    assert not capture.launch(Y, weights=W)
    capture.number = None
    assert not capture.launch(X, weights=W)


def test_streams_are_apart(capture):
    capture.launch(X, stream=1)
    assert not capture.launch(Y, weights=W, stream=2)
    assert capture.launch(Y, weights=W, stream=1)
