"""The tokens that some linear rule could choose.

Each token is a point whose coordinates are its logits in the four branches. A rule's argmax is the point furthest in
one direction, so it lies on the convex hull. Top-k would not do: a negative coefficient can promote any token.
"""

import numpy as np
from scipy.spatial import ConvexHull

# Fusing in float32 errs by less than this times the largest logit, so a point this near the hull may win or tie.
ROUNDING = 16 * float(np.finfo(np.float32).eps)
OUTERMOST = 600  # points whose hull is taken first, to rule most of the others out cheaply
CHUNK = 4096


def candidate_tokens(logits: np.ndarray) -> np.ndarray:
    """[branch, vocab] gives ascending token ids."""
    # Identical branches, as of a clip without audio, would make the hull flat.
    distinct = np.array([row for i, row in enumerate(logits) if not (logits[:i] == row).all(axis=1).any()], np.float64)
    margin = ROUNDING * np.abs(distinct).max()
    centred = distinct - distinct.mean(axis=1, keepdims=True)
    variances, axes = np.linalg.eigh(centred @ centred.T / centred.shape[1])
    if variances[0] <= margin**2:  # flat but for rounding, which could then favour any token
        kept = np.arange(centred.shape[1])
    elif len(centred) == 1:
        kept = np.flatnonzero((centred[0] >= centred.max() - margin) | (centred[0] <= centred.min() + margin))
    else:
        spreads = np.sqrt(variances)
        kept = _near_hull(centred.T @ (axes / spreads), spreads, margin)
    # Of tokens with equal logits the lowest id wins, and token 0 wins if identical branches cancel.
    _, first = np.unique(distinct[:, kept], axis=1, return_index=True)
    return np.union1d(kept[first], [0])


def _near_hull(points: np.ndarray, spreads: np.ndarray, margin: float) -> np.ndarray:
    """`points` [n, axes] are whitened; `margin` is a distance before the division by `spreads`."""

    def facets(indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Unit normals, and how far along each a point must be to come within the margin."""
        equations = ConvexHull(points[indices], qhull_options="Qt Q12").equations
        normals = equations[:, :-1]
        return normals, -equations[:, -1] - margin * np.linalg.norm(normals / spreads, axis=1)

    def reaching(indices: np.ndarray, normals: np.ndarray, reach: np.ndarray) -> np.ndarray:
        chunks = np.split(indices, range(CHUNK, len(indices), CHUNK))
        return np.concatenate([chunk[(points[chunk] @ normals.T >= reach).any(axis=1)] for chunk in chunks])

    radii = np.einsum("ij,ij->i", points, points) ** 0.5
    # With the extremes of each axis, so that a one-sided cloud still surrounds its centre.
    outermost = np.argpartition(-radii, min(OUTERMOST, len(radii) - 1))[: OUTERMOST + 1]
    normals, reach = facets(np.union1d(outermost, [points.argmin(axis=0), points.argmax(axis=0)]))
    outside = reaching(np.flatnonzero(radii >= reach.min()), normals, reach)
    return reaching(outside, *facets(outside))
