"""Attention in dense float64 torch, and inputs for comparing the kernels with it."""

import torch
from torch.nn import functional

from harness.kernels import Csr, compute_indptr
from harness.kernels.attention import attend
from tests.graphs import noise


def make_matrix(row_lengths, num_columns):
    """Unsorted rows that repeat columns. The values are NaN, since attention must ignore them."""
    indptr = compute_indptr(torch.tensor(row_lengths).long())
    generator, nnz = torch.Generator().manual_seed(0), int(indptr[-1])
    indices = torch.randint(num_columns, [nnz], generator=generator).int()
    return Csr(indptr, indices, torch.full([nnz], torch.nan), num_columns)


def make_inputs(matrix, heads, width):
    """values, src_scores and dst_scores, none of them contiguous."""
    num_dst, num_src = matrix.shape
    values = noise(width, heads, num_src).permute(2, 1, 0)
    scores = noise(heads, num_src, seed=1).T, noise(heads, num_dst, seed=2).T
    return [tensor.requires_grad_() for tensor in (values, *scores)]


def attend_densely(matrix, values, src_scores, dst_scores, slope=0.2, rate=0.0, key=0):
    """One softmax over all entries for each row and head, with the other rows' entries masked."""
    rows, columns, nnz = matrix.entry_rows(), matrix.indices.long(), matrix.num_entries
    logits = functional.leaky_relu(src_scores.double()[columns] + dst_scores.double()[rows], slope)
    in_row = (rows == torch.arange(matrix.shape[0])[:, None])[:, :, None]
    weights = logits.where(in_row, -1e300).softmax(1) * in_row
    mask = get_dropout_mask(nnz, values.shape[1], rate, key) if rate else 1
    return torch.einsum("veh,ehw->vhw", weights * mask, values.double()[columns])


def get_dropout_mask(nnz, heads, rate, key):
    """The CPU's mask, read from rows of one entry, whose weight before dropout is 1."""
    matrix, scores = make_matrix([1] * nnz, 1), torch.zeros(nnz, heads)
    values = torch.ones(1, heads, 1)
    return attend(matrix, values, values[:, :, 0], scores, 0.2, rate, key)[:, :, 0]


def aggregate_densely(matrix, edge_weights, x):
    indices = matrix.entry_rows(), matrix.indices.long()
    adjacency = torch.zeros(matrix.shape, dtype=torch.float64)
    return adjacency.index_put(indices, edge_weights.double(), accumulate=True) @ x.double()
