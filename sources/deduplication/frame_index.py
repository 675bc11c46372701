"""A nearest-neighbor index over the thumbnails of many surgeries."""

from collections.abc import Sequence

import numpy as np

from ..io.perceptual_hash import to_vectors

AXIS_COUNT = 8
"""The tree holds this many principal components. A projection never increases a distance."""
MAX_PCA_SAMPLES = 20_000


class FrameIndex:
    """A k-d tree over frames, whose results are verified on whole thumbnails.

    Args:
        thumbnails: For each surgery, uint8 [frames, THUMBNAIL_BYTES]. Not all may be empty.

    Attributes:
        surgery_indices: The surgery of each frame in the index.
    """

    def __init__(self, thumbnails: Sequence[np.ndarray]) -> None:
        from scipy.spatial import KDTree

        self._thumbnails = np.concatenate(thumbnails)
        self.surgery_indices = np.repeat(np.arange(len(thumbnails)), list(map(len, thumbnails)))
        sample = to_vectors(self._thumbnails[:: 1 + len(self._thumbnails) // MAX_PCA_SAMPLES])
        sample -= sample.mean(0)
        self._axes = np.linalg.eigh(sample.T @ sample)[1][:, -AXIS_COUNT:]
        projected = np.concatenate([to_vectors(frames) @ self._axes for frames in thumbnails])
        self._tree = KDTree(projected, leafsize=32, balanced_tree=False, compact_nodes=False)

    def _compute_distances(self, vectors: np.ndarray, frame_indices: np.ndarray) -> np.ndarray:
        return np.linalg.norm(to_vectors(self._thumbnails[frame_indices]) - vectors, axis=-1)

    def find_nearest(
        self, vectors: np.ndarray, radii: np.ndarray, count: int, eps: float = 0.0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Find up to `count` frames within the radius of each vector.

        Args:
            vectors: Queries from `to_vectors`, shape [queries, THUMBNAIL_BYTES].
            radii: The largest distance for each query.
            count: The maximum number of neighbors per query. It must be at least 2.
            eps: Makes the search approximate. Only frames within radius / (1 + eps) are certain.

        Returns:
            The query index and the frame index of each match.
        """
        _, neighbors = self._tree.query(
            vectors @ self._axes, count, eps, distance_upper_bound=radii.max()
        )
        neighbors = np.asarray(neighbors)
        query_indices, ranks = np.nonzero(neighbors < len(self._thumbnails))
        frame_indices = neighbors[query_indices, ranks]
        distances = self._compute_distances(vectors[query_indices], frame_indices)
        is_match = distances < radii[query_indices]
        return query_indices[is_match], frame_indices[is_match]

    def find_all(self, vector: np.ndarray, radius: float) -> tuple[np.ndarray, np.ndarray]:
        """Find the index and the distance of every frame within `radius` of one `vector`."""
        frame_indices = np.array(self._tree.query_ball_point(vector @ self._axes, radius), int)
        distances = self._compute_distances(vector, frame_indices)
        return frame_indices[distances < radius], distances[distances < radius]
