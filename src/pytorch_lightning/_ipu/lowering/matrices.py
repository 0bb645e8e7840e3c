"""Rewrites the operators that factor matrices and solve systems, a column at a time.

A singular matrix gives infinities where torch would raise an error.
"""

from typing import Any, List, Optional, Tuple

import torch
from torch import Tensor

from .builder import REWRITES, rewrite
from .terms import Unsupported

_MOST_COLUMNS = 128
_TAYLOR_TERMS, _MOST_SQUARINGS = 10, 20


def _steps(count: int) -> range:
    """Returns the steps of a loop over columns. The program holds code for each step, so their number is limited."""
    if count > _MOST_COLUMNS:
        raise Unsupported(
            f"An IPU takes a matrix apart column by column, and {count} are more than the limit of {_MOST_COLUMNS}. Use"
            " smaller blocks, or an iterative method."
        )
    return range(count)


def _eye(like: Tensor, size: int) -> Tensor:
    return torch.eye(size, dtype=like.dtype).expand(*like.shape[:-2], size, size)


def _no_error(matrix: Tensor) -> Tensor:
    """Returns the ``info`` result by which torch's ``_ex`` functions report success."""
    return torch.zeros(matrix.shape[:-2], dtype=torch.int)


def _nonzero(divisor: Tensor) -> Tensor:
    """Returns the divisor with one in place of each zero."""
    return torch.where(divisor == 0, 1, divisor)


def _exchanged(order: Tensor, row: int, other: Tensor) -> Tensor:
    """Returns ``order`` with the entries ``row`` and ``other`` swapped."""
    positions = torch.arange(order.shape[-1])
    return order.gather(-1, torch.where(positions == row, other, torch.where(positions == other, row, positions)))


def _permuted_rows(matrix: Tensor, order: Tensor) -> Tensor:
    batch = torch.broadcast_shapes(matrix.shape[:-2], order.shape[:-1])
    shape = (*batch, *matrix.shape[-2:])
    return matrix.expand(shape).gather(-2, order.unsqueeze(-1).expand(shape))


@rewrite("linalg_lu_factor_ex")
def _lu(matrix: Tensor, pivot: bool = True, check_errors: bool = False) -> Tuple[Tensor, Tensor, Tensor]:
    """Returns the packed LU factors, the pivots counted from one, and ``info``, by elimination with row exchanges."""
    rows, columns = map(torch.arange, matrix.shape[-2:])
    in_order = rows.expand(matrix.shape[:-1])
    pivots = []
    for step in _steps(min(matrix.shape[-2:])):
        pivots.append(matrix[..., step:, step].abs().argmax(-1, keepdim=True) + step)
        matrix = _permuted_rows(matrix, _exchanged(in_order, step, pivots[-1]))
        is_below = (rows > step).unsqueeze(-1)
        top = matrix[..., step : step + 1, :]
        factors = torch.where(is_below, matrix[..., step : step + 1] / _nonzero(top[..., step : step + 1]), 0)
        matrix = torch.where(
            is_below & (columns == step), factors, matrix - factors * torch.where(columns > step, top, 0)
        )
    return matrix, (torch.cat(pivots, -1) + 1).int(), _no_error(matrix)


def _order_of(pivots: Tensor, size: int) -> Tensor:
    """Returns the order of the rows after all the exchanges that ``pivots`` lists."""
    order = torch.arange(size).expand(*pivots.shape[:-1], size)
    for step in _steps(pivots.shape[-1]):
        order = _exchanged(order, step, pivots[..., step : step + 1].long() - 1)
    return order


@rewrite("lu_unpack")
def _unpack(factors: Tensor, pivots: Tensor, with_data: bool = True, with_pivots: bool = True) -> Tuple[Tensor, ...]:
    rows, rank = factors.shape[-2], min(factors.shape[-2:])
    permutation = (_order_of(pivots, rows).unsqueeze(-2) == torch.arange(rows).unsqueeze(-1)).to(factors.dtype)
    lower, upper = factors[..., :rank].tril(-1) + torch.eye(rows, rank), factors[..., :rank, :].triu()
    if not with_pivots:
        permutation = torch.empty(0)
    if not with_data:
        lower = upper = torch.empty(0)
    return permutation, lower, upper


@rewrite("linalg_solve_triangular")
def _substitute(matrix: Tensor, sides: Tensor, upper: bool, left: bool = True, unitriangular: bool = False) -> Tensor:
    """Solves a triangular system for the right-hand ``sides``, by forward or backward substitution."""
    if not left:
        return _substitute(matrix.mT, sides.mT, not upper, True, unitriangular).mT
    size = matrix.shape[-1]
    solved = {}
    steps = _steps(size)[::-1] if upper else _steps(size)
    for step in steps:
        row = sides[..., step : step + 1, :]
        solved[step] = row if unitriangular else row / matrix[..., step : step + 1, step : step + 1]
        sides = sides - matrix[..., step : step + 1] * solved[step]
    return torch.cat([solved[step].expand(*sides.shape[:-2], 1, -1) for step in range(size)], -2)


@rewrite("linalg_lu_solve")
def _solve_factored(factors: Tensor, pivots: Tensor, sides: Tensor, left: bool = True, adjoint: bool = False) -> Tensor:
    if not left:
        return _solve_factored(factors, pivots, sides.mT, True, not adjoint).mT
    order = _order_of(pivots, factors.shape[-1])
    if not adjoint:
        return _substitute(factors, _substitute(factors, _permuted_rows(sides, order), False, unitriangular=True), True)
    solved = _substitute(factors.mT, _substitute(factors.mT, sides, False), True, unitriangular=True)
    return _permuted_rows(solved, order.argsort(-1))


@rewrite("_linalg_solve_ex")
def _solve(matrix: Tensor, sides: Tensor, left: bool = True, check_errors: bool = False) -> Tuple[Tensor, ...]:
    factors, pivots, info = _lu(matrix)
    is_vector = sides.dim() == 1 or sides.shape == matrix.shape[:-1]
    solved = _solve_factored(factors, pivots, sides.unsqueeze(-1) if is_vector else sides, left)
    return solved.squeeze(-1) if is_vector else solved, factors, pivots, info


def _signed_diagonal(matrix: Tensor) -> Tuple[Tensor, Tensor, Tensor]:
    """Returns a vector whose product is the determinant, followed by the LU factors and the pivots."""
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
    """Returns the Cholesky factor and ``info``. Like torch, it reads one triangle and gives both a gradient."""
    symmetric = (matrix + matrix.mT) / 2
    values = (matrix.mT if upper else matrix).detach()
    rest = values.tril() + values.tril(-1).mT + (symmetric - symmetric.detach())
    columns = []
    for step in _steps(matrix.shape[-1]):
        column = rest[..., step : step + 1] / rest[..., step : step + 1, step : step + 1].sqrt()
        columns.append(column)
        rest = rest - column * column.mT
    lower = torch.cat(columns, -1).tril()
    return lower.mT if upper else lower, _no_error(matrix)


@rewrite("cholesky_solve")
def _solve_cholesky(sides: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    """Solves a system from its Cholesky factor. Like torch, it gives the factor's other triangle a gradient too."""
    lower = (factor.mT if upper else factor).detach().tril()
    solve = lambda sides: _substitute(lower.mT, _substitute(lower, sides, False), True)
    # This is zero, and only carries the factor's gradient.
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
    """Applies the Householder reflection ``I - scale * vector @ vector.mT`` to the matrix."""
    return matrix - scale * vector * (vector.mT @ matrix)


@rewrite("geqrf")
def _reflections(matrix: Tensor) -> Tuple[Tensor, Tensor]:
    """Returns the QR factorization as packed Householder vectors and their scales, with LAPACK's signs."""
    rows, columns = torch.arange(matrix.shape[-2]).unsqueeze(-1), torch.arange(matrix.shape[-1])
    scales: List[Tensor] = []
    for step in _steps(min(matrix.shape[-2:])):
        below = torch.where(rows > step, matrix[..., step : step + 1], 0)
        first = matrix[..., step : step + 1, step : step + 1]
        squares = below.square().sum(-2, keepdim=True)
        norm = torch.where(first < 0, 1, -1) * _nonzero(squares + first.square()).sqrt()
        scales.append(torch.where(squares == 0, 0, (norm - first) / norm))
        vector = below / _nonzero(first - norm) + (rows == step)
        matrix = torch.where(columns < step, matrix, _reflected(matrix, vector, scales[-1]))
        matrix = torch.where((rows > step) & (columns == step), vector, matrix)
    return matrix, torch.cat(scales, -1).squeeze(-2)


@rewrite("linalg_householder_product")
def _product_of_reflections(vectors: Tensor, scales: Tensor, columns: Optional[int] = None) -> Tensor:
    rows = torch.arange(vectors.shape[-2]).unsqueeze(-1)
    product = _eye(vectors, len(rows))[..., : columns or vectors.shape[-1]]
    for step in reversed(_steps(scales.shape[-1])):
        vector = torch.where(rows > step, vectors[..., step : step + 1], 0) + (rows == step)
        product = _reflected(product, vector, scales[..., step, None, None])
    return product


@rewrite("linalg_qr")
def _qr(matrix: Tensor, mode: str = "reduced") -> Tuple[Tensor, Tensor]:
    vectors, scales = _reflections(matrix)
    rank = matrix.shape[-2] if mode == "complete" else min(matrix.shape[-2:])
    orthogonal = torch.empty(0) if mode == "r" else _product_of_reflections(vectors, scales, rank)
    return orthogonal, vectors[..., :rank, :].triu()


@rewrite("linalg_matrix_exp")
def _exponential(matrix: Tensor) -> Tensor:
    """Returns the matrix exponential: it scales the matrix down, sums Taylor's series, and squares the sum."""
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
