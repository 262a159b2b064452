"""A decision tree, and the histogram of one column in each of its leaves. Each `columns` is (d, rows)."""

from dataclasses import dataclass, field

import numpy as np

from .quantiles import widen_extremes

_BIN_MARGIN = 1e-9  # keeps a probability off a bin's edge, which also belongs to the neighbouring value


@dataclass
class Binning:
    """Numbers the bins of one column from 1. Bin 0 holds the empty cells."""

    index: int
    thresholds: np.ndarray

    def __post_init__(self) -> None:
        self.thresholds = np.asarray(self.thresholds, np.float64)

    @property
    def bin_count(self) -> int:
        return len(self.thresholds) + 2

    def find_bins(self, columns: np.ndarray) -> np.ndarray:
        values = columns[self.index]
        return np.where(np.isnan(values), 0, np.searchsorted(self.thresholds, values) + 1)


@dataclass
class ScoreTerm:
    """The points that each bin of one column adds to some of a tree's scores."""

    binning: Binning
    scores: np.ndarray  # their indices
    points: np.ndarray  # (scores, bins)

    def __post_init__(self) -> None:
        self.scores = np.asarray(self.scores, np.int64)
        self.points = np.asarray(self.points, np.int64).reshape(len(self.scores), self.binning.bin_count)


def compute_scores(terms: list[ScoreTerm], columns: np.ndarray) -> np.ndarray:
    """Returns (scores, rows)."""
    score_count = max((term.scores.max() + 1 for term in terms), default=0)
    scores = np.zeros((score_count, columns.shape[1]))
    for term in terms:
        scores[term.scores] += term.points[:, term.binning.find_bins(columns)]
    return scores


@dataclass
class Tree:
    """A row goes right if its feature exceeds the node's threshold. The features are the d columns, then the scores."""

    features: np.ndarray
    thresholds: np.ndarray
    children: np.ndarray  # (nodes, 2). A leaf is its own child
    terms: list[ScoreTerm] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.features = np.asarray(self.features, np.int64)
        self.thresholds = np.asarray(self.thresholds, np.float64).reshape(self.features.shape)
        self.children = np.asarray(self.children, np.int64).reshape(len(self.features), 2)
        nodes = np.arange(len(self.features))[:, None]
        is_leaf = (self.children == nodes).all(1)
        is_split = ((self.children > nodes) & (self.children < len(nodes))).all(1)
        if not (is_leaf | is_split).all():  # `find_leaves` would not terminate
            raise ValueError("the children of a tree's node must be later nodes")
        max_score_count = sum(len(term.scores) for term in self.terms)
        if any(term.scores.max() >= max_score_count for term in self.terms):
            raise ValueError("a tree's scores must be numbered consecutively")

    def find_leaves(self, columns: np.ndarray) -> np.ndarray:
        """Returns each row's node index. An empty cell goes left."""
        features = np.vstack([columns, compute_scores(self.terms, columns)]) if self.terms else columns
        rows = np.arange(columns.shape[1])
        leaves = np.zeros_like(rows)
        while len(rows):
            nodes = leaves[rows]
            goes_right = features[self.features[nodes], rows] > self.thresholds[nodes]
            children = self.children[nodes, goes_right.astype(np.int64)]
            leaves[rows] = children
            rows = rows[children != nodes]
        return leaves


def build_single_leaf() -> Tree:
    return Tree(np.zeros(1), np.zeros(1), np.zeros((1, 2)))


def locate_bins(edges: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    return np.searchsorted(edges, probabilities, "right").clip(1, len(edges) - 1) - 1


@dataclass
class LeafHistograms:
    """Maps a column's marginal probabilities to those conditional on the row's leaf, and back."""

    tree: Tree
    edges: np.ndarray  # of the bins, in marginal probability
    cells: np.ndarray  # node · bins + bin, ascending, for each bin of a leaf that holds rows
    counts: np.ndarray  # the rows in each cell

    def __post_init__(self) -> None:
        self.edges = np.asarray(self.edges, np.float64)
        self.cells = np.asarray(self.cells, np.int64)
        self.counts = np.asarray(self.counts, np.int64).reshape(self.cells.shape)

    @property
    def bin_count(self) -> int:
        return len(self.edges) - 1

    @property
    def has_one_bin_per_leaf(self) -> bool:
        return bool(np.diff(self.cells // self.bin_count).all())

    def apply_cdf(self, marginal: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """`marginal` is (2, rows): the ends of an interval for each row."""
        leaves, first, stop = self._find_cell_ranges(columns)
        cumulative = np.append(0, self.counts.cumsum())
        bins = locate_bins(self.edges, marginal)
        fraction = (marginal - self.edges[bins]) / np.diff(self.edges)[bins]
        cells = leaves * self.bin_count + bins
        before = cumulative[np.searchsorted(self.cells, cells, "left")]
        through = cumulative[np.searchsorted(self.cells, cells, "right")]
        ranks = before - cumulative[first] + fraction * (through - before)
        leaf_rows = cumulative[stop] - cumulative[first]
        lower, upper = ranks / leaf_rows
        return widen_extremes(lower, upper, 1 / leaf_rows, 1 / leaf_rows)

    def invert_cdf(self, conditional: np.ndarray, columns: np.ndarray) -> np.ndarray:
        _, first, stop = self._find_cell_ranges(columns)
        cumulative = np.append(0, self.counts.cumsum())
        ranks = cumulative[first] + conditional * (cumulative[stop] - cumulative[first])
        entries = (np.searchsorted(cumulative, ranks) - 1).clip(first, stop - 1)
        fraction = ((ranks - cumulative[entries]) / self.counts[entries]).clip(_BIN_MARGIN, 1 - _BIN_MARGIN)
        bins = self.cells[entries] % self.bin_count
        return self.edges[bins] + fraction * np.diff(self.edges)[bins]

    def _find_cell_ranges(self, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns each row's leaf, and the start and stop of that leaf's entries in `cells`."""
        leaves = self.tree.find_leaves(columns)
        starts = np.searchsorted(self.cells, np.arange(len(self.tree.features) + 1) * self.bin_count)
        return leaves, starts[leaves], starts[leaves + 1]
