"""Prints src/ir/maths/coefficients.ts. Needs numpy and mpmath; format the result with biome.

Each polynomial minimises the largest weighted error, where the weight turns its own error into that of the function
built on it. Coefficients are rounded one at a time from the lowest, and the rest are fitted again to make up for it.
"""
import numpy as np
from mpmath import atanh, cos, erf, erfc, exp, expm1, log, mp, mpf, ncdf, pi, polyval, sin, sqrt

mp.dps = 50
NODES = 300


def minimax(basis, target):
    """Lawson's iteration: least squares, with more weight each time where the error is largest."""
    q, r = np.linalg.qr(basis)
    share = np.ones(len(target))
    for _ in range(150):
        root = np.sqrt(share)
        solution = np.linalg.lstsq(q * root[:, None], target * root, rcond=None)[0]
        share *= np.abs(q @ solution - target) + 1e-300
        share = share / share.max() + 1e-12
    return np.linalg.solve(r, solution)


def fit(function, weight, low, high, degree, rounded):
    points = [low + (high - low) * (1 - cos(pi * (i + 0.5) / NODES)) / 2 for i in range(NODES)]
    rows = [(x, function(x), weight(x)) for x in points]
    basis = np.array([[float(w * x**k) for k in range(degree + 1)] for x, _, w in rows])
    found = [mpf(0)] * (degree + 1)

    def errors():
        return np.array([float(w * (y - polyval(found[::-1], x))) for x, y, w in rows])

    for first in [-1, *range(degree + 1)]:
        start = max(first, 0)
        for k, change in enumerate(minimax(basis[:, start:], errors()), start):
            found[k] += change
        if first >= 0:
            found[first] = mpf(float(rounded(found[first])))
    return [str(rounded(c)) for c in found], np.abs(errors()).max()


def erf_exponent(a):
    return -log(erfc(a)) / a - 1


def erf_weight(a):
    return a * erfc(a) / erf(a)


def unmap(u):
    return 4 * u / (1 - u)


def gelu_weight(a):
    """Relative near zero, absolute beyond, and stricter in the tail, where the result itself is small."""
    return 16 * ncdf(-a) ** (mpf(17) / 16) * (a + 0.4) * (1 + a * a / 6)


def atanh_series(z, skipped):
    s = sqrt(z)
    return (2 * atanh(s) / s - sum(2 * z**k / (2 * k + 1) for k in range(skipped))) / z**skipped


QUARTER = (pi / 4 + 0.01) ** 2
# name: (what it approximates, {type: (function, weight, low, high, degree)})
FITS = {
    "EXP": ("(eʳ − 1) / r on [−ln 2 / 2, ln 2]", {
        t: (lambda r: expm1(r) / r, lambda r: r / exp(r), -0.3467, 0.6932, d) for t, d in [("f32", 5), ("f64", 12)]}),
    "EXPM1": ("(eʳ − 1 − r) / r² for |r| ≤ ln 2 / 2", {
        t: (lambda r: (expm1(r) - r) / r**2, lambda r: r * r / expm1(r), -0.3467, 0.3467, d)
        for t, d in [("f32", 4), ("f64", 10)]}),
    "ATANH": ("(2 atanh s − 2s) / s³ in s², for |s| ≤ 1/3", {
        t: (lambda z: atanh_series(z, 1), lambda z: z / 2, 0, 1 / 9, d) for t, d in [("f32", 3), ("f64", 9)]}),
    "ATANH_TAIL": ("(2 atanh s − 2s − 2s³/3) / s⁵ in s², for |s| ≤ 0.172", {
        t: (lambda z: atanh_series(z, 2), lambda z: z * z / 2, 0, 0.0296, d) for t, d in [("f32", 2), ("f64", 6)]}),
    "SIN": ("(sin r − r) / r³ in r², for |r| ≤ π/4", {
        t: (lambda z: (sin(sqrt(z)) / sqrt(z) - 1) / z, lambda z: z, 0, QUARTER, d)
        for t, d in [("f32", 2), ("f64", 5)]}),
    "COS": ("(cos r − 1) / r² in r², for |r| ≤ π/4", {
        t: (lambda z: (cos(sqrt(z)) - 1) / z, lambda z: z, 0, QUARTER, d) for t, d in [("f32", 2), ("f64", 6)]}),
    "ERF": ("−ln(erfc a) / a − 1: for f32 in a ≤ 4; for f64 less a, in a / (a + 4) with a ≤ 6", {
        "f32": (erf_exponent, erf_weight, 0, 4, 8),
        "f64": (lambda u: erf_exponent(unmap(u)) - unmap(u), lambda u: erf_weight(unmap(u)), 0, 0.6, 17)}),
    "NORMAL_TAIL": ("Φ(−a)^(−1/16) for a ≥ 0", {
        "f32": (lambda a: ncdf(-a) ** (-mpf(1) / 16), gelu_weight, 0, 7, 7)}),
}

print("/** Minimax polynomials, lowest power first, as printed by `scripts/fit-polynomials.py`. */")
for name, (meaning, cases) in FITS.items():
    fitted = {t: fit(*case, np.float32 if t == "f32" else float) for t, case in cases.items()}
    print(f"\n/** {meaning}. Error {' and '.join(f'{error:.1e}' for _, error in fitted.values())}. */")
    print(f"export const {name} = {{")
    for t, (coefficients, _) in fitted.items():
        print(f"  {t}: [{', '.join(coefficients)}],")
    print("};")
