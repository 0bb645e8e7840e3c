"""Factoring and solving, a column at a time. A singular matrix gives infinities where torch would raise an error."""

from typing import Any, List, Optional, Tuple

import torch
from torch import Tensor

from .builder import REWRITES, rewrite
from .terms import Unsupported

_LARGEST = 128
_TAYLOR_TERMS, _MOST_SQUARINGS = 10, 20


def _steps(count: int) -> range:
    if count > _LARGEST:
        raise Unsupported(
            f"An IPU takes a matrix apart column by column, and {count} are more than the limit of {_LARGEST}. Use"
            " smaller blocks, or an iterative method."
        )
    return range(count)


def _eye(like: Tensor, size: int) -> Tensor:
    return torch.eye(size, dtype=like.dtype).expand(*like.shape[:-2], size, size)


def _no_error(matrix: Tensor) -> Tensor:
    return torch.zeros(matrix.shape[:-2], dtype=torch.int)


def _nonzero(divisor: Tensor) -> Tensor:
    return torch.where(divisor == 0, 1, divisor)


def _exchanged(order: Tensor, row: int, other: Tensor) -> Tensor:
    """``order`` with the entries ``row`` and ``other`` swapped."""
    places = torch.arange(order.shape[-1])
    return order.gather(-1, torch.where(places == row, other, torch.where(places == other, row, places)))


def _rows(matrix: Tensor, order: Tensor) -> Tensor:
    batch = torch.broadcast_shapes(matrix.shape[:-2], order.shape[:-1])
    shape = (*batch, *matrix.shape[-2:])
    return matrix.expand(shape).gather(-2, order.unsqueeze(-1).expand(shape))


@rewrite("linalg_lu_factor_ex")
def _lu(matrix: Tensor, pivot: bool = True, check_errors: bool = False) -> Tuple[Tensor, Tensor, Tensor]:
    rows, columns = map(torch.arange, matrix.shape[-2:])
    in_order, pivots = rows.expand(matrix.shape[:-1]), []
    for at in _steps(min(matrix.shape[-2:])):
        pivots.append(matrix[..., at:, at].abs().argmax(-1, keepdim=True) + at)
        matrix = _rows(matrix, _exchanged(in_order, at, pivots[-1]))
        is_below, top = (rows > at).unsqueeze(-1), matrix[..., at : at + 1, :]
        factors = torch.where(is_below, matrix[..., at : at + 1] / _nonzero(top[..., at : at + 1]), 0)
        matrix = torch.where(is_below & (columns == at), factors, matrix - factors * torch.where(columns > at, top, 0))
    return matrix, (torch.cat(pivots, -1) + 1).int(), _no_error(matrix)


def _order_of(pivots: Tensor, size: int) -> Tensor:
    order = torch.arange(size).expand(*pivots.shape[:-1], size)
    for at in _steps(pivots.shape[-1]):
        order = _exchanged(order, at, pivots[..., at : at + 1].long() - 1)
    return order


@rewrite("lu_unpack")
def _unpack(factors: Tensor, pivots: Tensor, with_data: bool = True, with_pivots: bool = True) -> Tuple[Tensor, ...]:
    rows, rank, nothing = factors.shape[-2], min(factors.shape[-2:]), torch.empty(0)
    permutation = (_order_of(pivots, rows).unsqueeze(-2) == torch.arange(rows).unsqueeze(-1)).to(factors.dtype)
    lower, upper = factors[..., :rank].tril(-1) + torch.eye(rows, rank), factors[..., :rank, :].triu()
    return permutation if with_pivots else nothing, *((lower, upper) if with_data else (nothing, nothing))


@rewrite("linalg_solve_triangular")
def _substitute(matrix: Tensor, sides: Tensor, upper: bool, left: bool = True, unitriangular: bool = False) -> Tensor:
    if not left:
        return _substitute(matrix.mT, sides.mT, not upper, True, unitriangular).mT
    size, solved = matrix.shape[-1], {}
    for at in reversed(_steps(size)) if upper else _steps(size):
        row = sides[..., at : at + 1, :]
        solved[at] = row if unitriangular else row / matrix[..., at : at + 1, at : at + 1]
        sides = sides - matrix[..., at : at + 1] * solved[at]
    return torch.cat([solved[at].expand(*sides.shape[:-2], 1, -1) for at in range(size)], -2)


@rewrite("linalg_lu_solve")
def _solve_factored(factors: Tensor, pivots: Tensor, sides: Tensor, left: bool = True, adjoint: bool = False) -> Tensor:
    if not left:
        return _solve_factored(factors, pivots, sides.mT, True, not adjoint).mT
    order = _order_of(pivots, factors.shape[-1])
    if not adjoint:
        return _substitute(factors, _substitute(factors, _rows(sides, order), False, unitriangular=True), True)
    solved = _substitute(factors.mT, _substitute(factors.mT, sides, False), True, unitriangular=True)
    return _rows(solved, order.argsort(-1))


@rewrite("_linalg_solve_ex")
def _solve(matrix: Tensor, sides: Tensor, left: bool = True, check_errors: bool = False) -> Tuple[Tensor, ...]:
    factors, pivots, info = _lu(matrix)
    is_vector = sides.dim() == 1 or sides.shape == matrix.shape[:-1]
    solved = _solve_factored(factors, pivots, sides.unsqueeze(-1) if is_vector else sides, left)
    return solved.squeeze(-1) if is_vector else solved, factors, pivots, info


def _signed_diagonal(matrix: Tensor) -> Tuple[Tensor, Tensor, Tensor]:
    """Its product is the determinant."""
    factors, pivots, _ = _lu(matrix)
    diagonal = factors.diagonal(0, -2, -1)
    return torch.where(pivots == torch.arange(1, pivots.shape[-1] + 1), diagonal, -diagonal), factors, pivots


@rewrite("_linalg_det")
def _determinant(matrix: Tensor) -> Tuple[Tensor, ...]:
    diagonal, *rest = _signed_diagonal(matrix)
    return diagonal.prod(-1), *rest


@rewrite("_linalg_slogdet")
def _log_determinant(matrix: Tensor) -> Tuple[Tensor, ...]:
    diagonal, *rest = _signed_diagonal(matrix)
    return diagonal.sign().prod(-1), diagonal.abs().log().sum(-1), *rest


@rewrite("linalg_cholesky_ex")
def _cholesky(matrix: Tensor, upper: bool = False, check_errors: bool = False) -> Tuple[Tensor, Tensor]:
    """torch reads one triangle, and shares the gradient between both."""
    both, read = (matrix + matrix.mT) / 2, (matrix.mT if upper else matrix).detach()
    rest, columns = read.tril() + read.tril(-1).mT + (both - both.detach()), []
    for at in _steps(matrix.shape[-1]):
        column = rest[..., at : at + 1] / rest[..., at : at + 1, at : at + 1].sqrt()
        columns.append(column)
        rest = rest - column * column.mT
    lower = torch.cat(columns, -1).tril()
    return lower.mT if upper else lower, _no_error(matrix)


@rewrite("cholesky_solve")
def _solve_cholesky(sides: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    """torch gives the other triangle a gradient too, as if the factor were full."""
    lower = (factor.mT if upper else factor).detach().tril()
    solve = lambda sides: _substitute(lower.mT, _substitute(lower, sides, False), True)
    change = factor - factor.detach()
    change = (change.mT if upper else change) @ lower.mT
    return solve(sides - (change + change.mT) @ solve(sides.detach()))


@rewrite("triangular_solve")
def _triangular_solve(
    sides: Tensor, matrix: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> Tuple[Tensor, Tensor]:
    solved = _substitute(matrix.mT if transpose else matrix, sides, upper != transpose, True, unitriangular)
    return solved, matrix.expand(*solved.shape[:-2], -1, -1).clone()


def _reflected(matrix: Tensor, vector: Tensor, scale: Tensor) -> Tensor:
    return matrix - scale * vector * (vector.mT @ matrix)


@rewrite("geqrf")
def _reflections(matrix: Tensor) -> Tuple[Tensor, Tensor]:
    """Householder's, with LAPACK's signs."""
    rows, columns = torch.arange(matrix.shape[-2]).unsqueeze(-1), torch.arange(matrix.shape[-1])
    scales: List[Tensor] = []
    for at in _steps(min(matrix.shape[-2:])):
        below, first = torch.where(rows > at, matrix[..., at : at + 1], 0), matrix[..., at : at + 1, at : at + 1]
        squares = below.square().sum(-2, keepdim=True)
        norm = torch.where(first < 0, 1, -1) * _nonzero(squares + first.square()).sqrt()
        scales.append(torch.where(squares == 0, 0, (norm - first) / norm))
        vector = below / _nonzero(first - norm) + (rows == at)
        matrix = torch.where(columns < at, matrix, _reflected(matrix, vector, scales[-1]))
        matrix = torch.where((rows > at) & (columns == at), vector, matrix)
    return matrix, torch.cat(scales, -1).squeeze(-2)


@rewrite("linalg_householder_product")
def _product_of_reflections(vectors: Tensor, scales: Tensor, columns: Optional[int] = None) -> Tensor:
    rows = torch.arange(vectors.shape[-2]).unsqueeze(-1)
    product = _eye(vectors, len(rows))[..., : columns or vectors.shape[-1]]
    for at in reversed(_steps(scales.shape[-1])):
        vector = torch.where(rows > at, vectors[..., at : at + 1], 0) + (rows == at)
        product = _reflected(product, vector, scales[..., at, None, None])
    return product


@rewrite("linalg_qr")
def _qr(matrix: Tensor, mode: str = "reduced") -> Tuple[Tensor, Tensor]:
    vectors, scales = _reflections(matrix)
    rank = matrix.shape[-2] if mode == "complete" else min(matrix.shape[-2:])
    orthogonal = torch.empty(0) if mode == "r" else _product_of_reflections(vectors, scales, rank)
    return orthogonal, vectors[..., :rank, :].triu()


@rewrite("linalg_matrix_exp")
def _exponential(matrix: Tensor) -> Tensor:
    norm = matrix.detach().abs().sum(-1, keepdim=True).amax(-2, keepdim=True)
    squarings = norm.clamp(min=1).log2().ceil().clamp(max=_MOST_SQUARINGS)
    small = matrix / squarings.exp2()
    total = identity = _eye(matrix, matrix.shape[-1])
    for power in range(_TAYLOR_TERMS, 0, -1):
        total = identity + small @ total / power
    for count in range(_MOST_SQUARINGS):
        factor = torch.where(squarings > count, total, identity)
        total = total @ factor
    return total


def _inverse(matrix: Tensor, **_: Any) -> Tuple[Tensor, Tensor]:
    factors, pivots, info = _lu(matrix)
    return _solve_factored(factors, pivots, _eye(matrix, matrix.shape[-1])), info


REWRITES.update(
    _linalg_check_errors=lambda *args, **kwargs: None,
    cholesky=lambda matrix, upper=False: _cholesky(matrix, upper)[0],
    cholesky_inverse=lambda factor, upper=False: _solve_cholesky(_eye(factor, factor.shape[-1]), factor, upper),
    linalg_inv_ex=_inverse,
    linalg_lu=lambda matrix, pivot=True: _unpack(*_lu(matrix)[:2]),
)
