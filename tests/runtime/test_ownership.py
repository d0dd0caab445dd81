"""Telling a result that is its receiver's alone from one that has to be copied."""

import weakref

import numpy as np
import pytest

from streamrt._support.ownership import is_shared


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def test_new_arrays_and_their_only_views_are_private():
    made = [np.zeros(4), np.zeros((2, 2)).T[1:], np.frombuffer(bytes(8))]
    assert not any(is_shared(made, i) for i in range(len(made)))


@pytest.mark.parametrize(
    "keep", [lambda x: x, lambda x: x[1:], memoryview, weakref.ref, np.from_dlpack]
)
def test_an_array_is_shared_while_anything_reaches_it(keep):
    made = [np.zeros(4)]
    kept = keep(made[0])
    assert is_shared(made, 0)
    del kept
    assert not is_shared(made, 0)


def test_arrays_over_other_memory_are_shared():
    base = np.zeros(4)
    made = [base[1:], np.from_dlpack(base), np.frombuffer(bytearray(8)), np.ma.array([1]), object()]
    made += list(np.zeros((2, 2)))
    assert all(is_shared(made, i) for i in range(len(made)))


@pytest.mark.parametrize("mode", ["enable_grad", "no_grad", "inference_mode"])
def test_new_tensors_and_their_only_views_are_private(torch, mode):
    with getattr(torch, mode)():
        made = [torch.zeros(4), torch.zeros(2, 2).T[1:], torch.zeros(4).detach()]
    assert not any(is_shared(made, i) for i in range(len(made)))


@pytest.mark.parametrize("view", [False, True])
@pytest.mark.parametrize(
    "keep",
    [
        lambda x: x,
        lambda x: x[1:],
        lambda x: x.detach(),
        lambda x: x.data,
        lambda x: x.numpy(),
        lambda x: x.untyped_storage(),
        lambda x: x.__dlpack__(),
        lambda x: x if x._base is None else x._base,
        np.from_dlpack,
    ],
)
def test_a_tensor_is_shared_while_anything_reaches_it(torch, keep, view):
    made = [torch.zeros(4)[1:] if view else torch.zeros(4)]
    _kept = keep(made[0])
    assert is_shared(made, 0)


def test_tensors_over_other_memory_are_shared(torch):
    array, tensor, weight = np.zeros(4), torch.zeros(4), torch.zeros(4, requires_grad=True)
    weight.sum().backward()
    with torch.inference_mode():
        static = torch.zeros(4)
        made = [static[1:]]
    made += [torch.from_numpy(array), torch.from_dlpack(array), torch.from_dlpack(tensor)]
    made += [tensor.numpy(), weight.grad, torch.zeros(4).share_memory_(), tensor.to_sparse()]
    assert all(is_shared(made, i) for i in range(len(made)))
