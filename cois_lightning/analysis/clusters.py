"""The clusters that `--cluster` names: rows that are not independent, such as one account's."""

import logging

import numpy as np

from cois_lightning.analysis.grouping import BLANK_GROUP, RowGroups
from cois_lightning.errors import format_count, format_truncated_list
from cois_lightning.evaluation.clustered import ClusterCells, make_cells

log = logging.getLogger(__name__)

_RECOMMENDED_CLUSTER_COUNT = 20


class Clusters:
    """Each row's cluster. A row with a blank cell is clustered only with reposts of its image.

    Args:
        name: The cluster column, as messages name it.
        partition: The rows, grouped by that column.
        row_images: Each row's image index, `(rows,)`.
        groups: The `--by` groups, if there are any.
        is_by_column: Whether the cluster column is also a `--by` column. Each group then describes
            one cluster, within which images are independent.

    Attributes:
        name: The cluster column, as messages name it.
        is_by_column: Whether it is also a `--by` column.
        cluster_count: The number of its distinct values, without the blank.
        blank_row_count: The number of rows whose cell is blank.
    """

    def __init__(
        self,
        name: str,
        partition: RowGroups,
        row_images: np.ndarray,
        groups: RowGroups | None,
        is_by_column: bool,
    ) -> None:
        """Assign the cluster ids, and index the rows by group."""
        self.name = name
        self.is_by_column = is_by_column
        is_blank_value = np.array([value == BLANK_GROUP for value in partition.names])
        is_blank = is_blank_value[partition.row_groups]
        self.blank_row_count = int(is_blank.sum())
        self.cluster_count = len(partition.names)
        if self.blank_row_count:
            self.cluster_count -= 1
        singleton_cluster_ids = len(partition.names) + row_images
        self._row_clusters = np.where(is_blank, singleton_cluster_ids, partition.row_groups)
        self._row_images = row_images
        self._groups = groups
        if groups:
            self._rows_by_group = np.argsort(groups.row_groups, kind="stable")
            self._group_offsets = np.r_[0, np.bincount(groups.row_groups).cumsum()]
        log.info("Intervals allow for %s by %s.", format_count(self.cluster_count, "cluster"), name)

    def get_cells(self, group_index: int | None) -> ClusterCells | None:
        """Count a group's rows by cluster and image.

        Args:
            group_index: The index of a `--by` group, or None for the full table.

        Returns:
            A cell for each distinct (cluster, image) pair. It is None for a group if
            `is_by_column`, since the group is then a single cluster whose images count as
            independent.
        """
        if group_index is None:
            return make_cells(self._row_clusters, self._row_images)
        if self.is_by_column:
            return None
        start, end = self._group_offsets[group_index : group_index + 2]
        rows = self._rows_by_group[start:end]
        return make_cells(self._row_clusters[rows], self._row_images[rows])

    def get_image_clusters(self, image_indices: np.ndarray) -> np.ndarray:
        """Get the cluster of some images, taken from their first rows.

        Args:
            image_indices: Indices into the scored images, `(selected,)`.

        Returns:
            The cluster ids, `(selected,)`.
        """
        first_rows = np.unique(self._row_images, return_index=True)[1]
        return self._row_clusters[first_rows[image_indices]]

    def list_notices(self, labeled_indices: np.ndarray, estimated_groups: set[str]) -> list[str]:
        """List caveats on blank cells, on too few clusters, and on groups with a single cluster.

        Args:
            labeled_indices: The indices of the labeled images, `(labeled,)`.
            estimated_groups: The names of the groups that have an interval.

        Returns:
            One message per caveat.
        """
        notices = []
        if self.blank_row_count:
            subject = format_count(self.blank_row_count, "row has", "rows have")
            notices.append(
                f"{subject} no {self.name}. Each such image counts as a cluster of its own."
            )
        is_labeled = np.isin(self._row_images, labeled_indices)
        labeled_clusters = self._row_clusters[is_labeled]
        cluster_count = len(np.unique(labeled_clusters))
        if cluster_count < _RECOMMENDED_CLUSTER_COUNT:
            notices.append(
                f"The number of clusters with labels is {cluster_count}. With fewer than "
                f"{_RECOMMENDED_CLUSTER_COUNT}, the intervals are wide, and less reliable."
            )
        if self._groups and not self.is_by_column:
            labeled_groups = self._groups.row_groups[is_labeled]
            pairs = np.unique(np.column_stack([labeled_groups, labeled_clusters]), axis=0)
            single_cluster = np.flatnonzero(np.bincount(pairs[:, 0]) == 1)
            names = [self._groups.names[index] for index in single_cluster]
            names = [name for name in names if name in estimated_groups]
            if names:
                notices.append(
                    f"All labels of {format_truncated_list(names)} come from one {self.name}, so "
                    "variation between clusters is unknown there, and the intervals span most of "
                    "the scale."
                )
        return notices
