"""No holder of a pooled tensor's memory can observe its reuse."""

import gc

import numpy as np
import pytest
import torch

from harness.kernels.cpu import buffers

SHAPE = 2048, 1024
# Each way to keep the memory, and how to read it again.
HOLDERS = {
    "view": (lambda x: x[5:7].T, lambda held: held),
    "detached": (lambda x: x.detach(), lambda held: held),
    "data": (lambda x: x.data, lambda held: held),
    "other dtype": (lambda x: x.view(torch.int32), lambda held: held.view(torch.float32)),
    "NumPy view": (lambda x: x[5:7].numpy()[:, ::2], torch.from_numpy),
    "memoryview": (lambda x: memoryview(x.numpy()), lambda held: torch.tensor(np.asarray(held))),
    "DLPack": (np.from_dlpack, lambda held: torch.tensor(held)),
    "storage": (lambda x: x.untyped_storage(), lambda held: torch.empty(0).set_(held)),
    "autograd": (
        lambda x: (weight := torch.ones(1024, requires_grad=True), (x @ weight).mean()),
        lambda held: torch.autograd.grad(held[1], held[0])[0],
    ),
}


@pytest.fixture(autouse=True)
def empty_pool():
    gc.collect()
    buffers.release_buffers()


@pytest.mark.parametrize(("hold", "read"), HOLDERS.values(), ids=HOLDERS)
def test_a_buffer_is_reused_only_after_its_last_holder(hold, read):
    x = buffers.allocate(*SHAPE).fill_(1)
    address, held = x.data_ptr(), hold(x)
    del x
    other = buffers.allocate(*SHAPE).fill_(2)
    assert other.data_ptr() != address and read(held).eq(1).all()
    del held
    assert buffers.allocate(2000, 1024).data_ptr() == address


def test_a_pooled_tensor_can_shrink_and_move_to_shared_memory():
    x = buffers.allocate(*SHAPE).fill_(1).resize_(10, 3).share_memory_()
    buffers.allocate(*SHAPE).fill_(2)
    assert torch.equal(x, torch.ones(10, 3))


def test_growing_a_pooled_tensor_raises_and_leaves_its_memory_intact():
    x = buffers.allocate(*SHAPE).fill_(1)
    view = x[:]
    with pytest.raises(RuntimeError, match="not resizable"):
        x.resize_(4096, 1024)
    assert view.eq(1).all()
