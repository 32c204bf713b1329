"""Ops that are matrix products."""

import math
import string

import numpy as np

from korch.pipeline.frontends.arrays import check_size
from korch.pipeline.frontends.onnx.graph import Builder, Node, Value, rule

# A value, and one letter for each of its axes.
Term = tuple[Value, str]


@rule("MatMul")
def matmul(build: Builder, node: Node) -> Value | None:
    a, b = node.inputs
    if a.rank == 1:
        return build.Squeeze(build.MatMul(build.Unsqueeze(a, [0]), b), [-2 if b.rank > 1 else -1])
    if b.rank == 1:
        return build.Squeeze(build.MatMul(a, build.Unsqueeze(b, [1])), [-1])
    if a.size and b.size:
        return None
    shape = np.matmul(np.broadcast_to(False, a.shape), np.broadcast_to(False, b.shape)).shape
    return build.Expand(build.constant(0, a.dtype), shape)


@rule("Gemm")
def gemm(build: Builder, node: Node) -> Value:
    def operand(x: Value, flag: str) -> Value:
        return (
            build.Transpose(x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])
            if node.get(flag) and x.rank > 1
            else x
        )

    a, b = operand(node.inputs[0], "transA"), operand(node.inputs[1], "transB")
    alpha, beta, bias = node.get("alpha", 1), node.get("beta", 1), node.input(2)
    y = build.MatMul(a, b)
    y = y if alpha == 1 else build.Mul(y, alpha)
    if bias is None or beta == 0:
        return y
    return build.Add(y, bias if beta == 1 else build.Mul(bias, beta))


@rule("Einsum")
def einsum(build: Builder, node: Node) -> Value:
    terms, output = _parse_equation(node.get("equation"), node.inputs)
    terms = [_diagonals(build, term) for term in terms]
    while len(terms) > 1:
        left, right, *terms = terms
        needed = output + "".join(letters for _, letters in terms)
        terms.insert(0, _contract(build, left, right, needed))
    return _arrange(build, terms[0], output)


def _parse_equation(equation: str, operands: list[Value]) -> tuple[list[Term], str]:
    """The operands and the result with a letter for every axis, those of an ellipsis included."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    terms = []
    for operand, letters in zip(operands, inputs.split(","), strict=True):
        hidden = operand.rank - len(letters.replace("...", ""))
        if hidden < 0 or (hidden and "..." not in letters):
            raise ValueError(f"{letters!r} does not fit an operand of rank {operand.rank}")
        terms.append((operand, letters.replace("...", spare[:hidden][::-1])))
    ellipsis = "".join(letter for letter in reversed(spare) if any(letter in letters for _, letters in terms))
    if not arrow:
        output = "..." + "".join(sorted(letter for letter in inputs if letter.isalpha() and inputs.count(letter) == 1))
    return terms, output.replace("...", ellipsis)


def _diagonals(build: Builder, term: Term) -> Term:
    """The term with each repeated letter read along its diagonal."""
    x, letters = term
    sizes = dict(zip(letters, x.shape))
    if len(sizes) == len(letters):
        return term
    grids = dict(zip(sizes, np.indices(list(sizes.values()))))
    flat = np.ravel_multi_index([grids[letter] for letter in letters], x.shape)
    return build.Gather(build.reshape(x, [-1]), flat), "".join(sizes)


def _arrange(build: Builder, term: Term, wanted: str) -> Value:
    """The term summed over the letters that are not wanted, with its axes in the wanted order."""
    x, letters = term
    summed = [axis for axis, letter in enumerate(letters) if letter not in wanted]
    kept = [letter for letter in letters if letter in wanted]
    x = build.ReduceSum(x, summed, keepdims=0, noop_with_empty_axes=1)
    return build.Transpose(x, perm=[kept.index(letter) for letter in wanted])


def _contract(build: Builder, left: Term, right: Term, needed: str) -> Term:
    sizes = dict(zip(left[1], left[0].shape))
    for letter, size in zip(right[1], right[0].shape):
        (sizes[letter],) = np.broadcast_shapes(size, sizes.get(letter, 1))

    def matrices(term: Term, *groups: str) -> Value:
        letters = "".join(groups)
        x = build.Expand(_arrange(build, term, letters), [sizes[letter] for letter in letters])
        return build.reshape(x, [math.prod(sizes[letter] for letter in group) for group in groups])

    batch = "".join(letter for letter in left[1] if letter in right[1] and letter in needed)
    inner = "".join(letter for letter in left[1] if letter in right[1] and letter not in needed)
    rows = "".join(letter for letter in left[1] if letter not in right[1] and letter in needed)
    columns = "".join(letter for letter in right[1] if letter not in left[1] and letter in needed)
    product = build.MatMul(matrices(left, batch, rows, inner), matrices(right, batch, inner, columns))
    return build.reshape(product, [sizes[letter] for letter in batch + rows + columns]), batch + rows + columns


@rule("DFT")
def fourier_transform(build: Builder, node: Node) -> Value:
    """As a product with the transform's matrix, which suits the short frames that models use."""
    x, inverse = node.inputs[0], node.get("inverse", 0)
    axis = range(x.rank)[int(node.constant(2, -2))]
    size, parts = x.shape[axis], x.shape[-1]
    real_result = inverse and node.get("onesided")
    length = int(node.constant(1, 2 * (size - 1) if real_result else size))
    check_size("the matrix of a Fourier transform", [size, length, 4 * 16])
    basis = np.eye(size)[:, None] * np.array([1, 1j])[:parts, None]
    if real_result:
        matrix = np.fft.irfft(basis, length)[..., None]
    else:
        spectrum = (np.fft.ifft if inverse else np.fft.fft)(basis, length)
        spectrum = spectrum[..., : length // 2 + 1] if node.get("onesided") else spectrum
        matrix = np.stack([spectrum.real, spectrum.imag], axis=-1)
    order = [*range(axis), *range(axis + 1, x.rank - 1), axis, x.rank - 1]
    rows = build.widen(build.Transpose(x, perm=order))
    y = build.MatMul(build.reshape(rows, [-1, size * parts]), matrix.reshape(size * parts, -1).astype(rows.dtype))
    y = build.reshape(y, rows.shape[:-2] + matrix.shape[2:])
    return build.cast(build.Transpose(y, perm=np.argsort(order).tolist()), x.dtype)


@rule("STFT")
def short_time_fourier_transform(build: Builder, node: Node) -> Value:
    signal, step, window = node.inputs[0], int(node.constant(1)), node.input(2)
    length = window.size if window else int(node.constant(3))
    starts = np.arange(0, signal.shape[1] - length + 1, step)
    frames = build.Gather(signal, starts[:, None] + np.arange(length), axis=1)
    if window:
        frames = build.Mul(frames, build.reshape(window, [-1, 1]))
    return build.DFT(frames, onesided=node.get("onesided", 1))


@rule("Det")
def determinant(build: Builder, node: Node) -> Value:
    """By elimination with partial pivoting. IREE's own form divides by zero pivots."""
    matrix = build.widen(node.inputs[0])
    result = build.Expand(build.constant(1, matrix.dtype), (*matrix.shape[:-2], 1, 1))
    for size in range(matrix.shape[-1], 0, -1):
        chosen = build.ArgMax(build.Abs(build.slice(matrix, -1, 0, 1)), axis=-2)
        is_chosen = build.Equal(chosen, np.arange(size)[:, None])
        pivot_row = build.ReduceSum(build.Where(is_chosen, matrix, 0), [-2])
        pivot = build.slice(pivot_row, -1, 0, 1)
        result = build.Mul(result, build.Where(build.Equal(chosen, 0), pivot, build.Neg(pivot)))
        rest = build.slice(build.Where(is_chosen, build.slice(matrix, -2, 0, 1), matrix), -2, 1, size)
        factors = build.Div(build.slice(rest, -1, 0, 1), build.Where(build.Equal(pivot, 0), 1, pivot))
        matrix = build.slice(build.Sub(rest, build.Mul(factors, pivot_row)), -1, 1, size)
    return build.cast(build.reshape(result, matrix.shape[:-2]), node.inputs[0].dtype)
