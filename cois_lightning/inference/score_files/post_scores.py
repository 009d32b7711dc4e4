"""Aggregate image scores to post scores. A post is a table row with any number of images."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any, Self, overload

import polars as pl

from cois_lightning.inference.score_files.image_cell import format_image_cell
from cois_lightning.storage.text import escape_surrogates, restore_surrogates

_BATCH_SIZE = 10_000
_MAX_ERRORS_PER_POST = 3
_ROW_INDEX = "row index"  # a temporary column


class PathSequence(Sequence[str]):
    """Paths that are stored compactly in a Polars series, and read as Python strings.

    Args:
        paths: Relative paths with forward slashes and escaped surrogates.
        root: The directory that is prepended to each path.
    """

    def __init__(self, paths: pl.Series, root: Path) -> None:
        self._paths = paths
        self._root = "" if root == Path() else str(root)

    def __len__(self) -> int:
        """Return the number of paths."""
        return len(self._paths)

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[str]: ...
    def __getitem__(self, index: int | slice) -> str | Sequence[str]:
        """Return one path, or a list of paths for a slice."""
        if isinstance(index, slice):
            return [self._join_root(path) for path in self._paths[index]]
        return self._join_root(self._paths[int(index)])

    def __iter__(self) -> Iterator[str]:
        """Iterate over the paths."""
        return map(self._join_root, self._paths)

    def _join_root(self, path: str) -> str:
        """Convert a stored path to a native one below the root."""
        native_path = restore_surrogates(path).replace("/", os.sep)
        return os.path.join(self._root, native_path)  # noqa: PTH118


@dataclass(frozen=True)
class PostImages:
    """The distinct images of some posts.

    Attributes:
        names: Their paths, from the current directory.
        posts: For each post, `images` (a list of indices into `names`) and `error` (why any of
            its references has no file, or null).
    """

    names: Sequence[str]
    posts: pl.DataFrame

    @classmethod
    def from_rows(cls, rows: pl.DataFrame, root: Path) -> Self:
        """Index the distinct files of resolved posts.

        Args:
            rows: `Resolution.rows`, with the columns `paths` and `error`.
            root: The directory to which those paths are relative.

        Returns:
            The files in order of first occurrence, and the posts with indices in place of paths.
        """
        paths = rows["paths"].explode().unique(maintain_order=True)
        if len(paths):
            indices = pl.int_range(len(paths), dtype=pl.UInt32, eager=True)
            image_index = pl.element().replace_strict(paths, indices, return_dtype=pl.UInt32)
        else:
            image_index = pl.element().cast(pl.UInt32)
        posts = rows.select("error", images=pl.col("paths").list.eval(image_index))
        return cls(PathSequence(paths, root), posts)


@dataclass(frozen=True)
class ScoreSchema:
    """The output columns of a job.

    Attributes:
        columns: Their names in order, from `image` to `error`.
        class_columns: For each column that holds a predicted class, the column of each class's
            probability. All others but `image` and `error` hold numbers.
        decimals: The number of decimals to which a mean is rounded, or None to keep all.
    """

    columns: Sequence[str]
    class_columns: Mapping[str, Mapping[str, str]]
    decimals: int | None = None

    def make_frame(self, rows: Iterable[Mapping[str, Any]]) -> pl.DataFrame:
        """Collect image rows in a data frame, converting one batch at a time.

        Args:
            rows: The values of each image by column name. A missing value becomes null.

        Returns:
            A frame with `columns`.
        """
        schema = pl.Schema({name: self._get_dtype(name) for name in self.columns})
        frames = [pl.DataFrame(schema=schema)]
        for batch in batched(rows, _BATCH_SIZE, strict=False):
            columns = {name: [row.get(name) for row in batch] for name in self.columns}
            for name in ("image", "error"):
                columns[name] = [cell and escape_surrogates(cell) for cell in columns[name]]
            frames.append(pl.DataFrame(columns, schema=schema))
        return pl.concat(frames)

    def _get_dtype(self, name: str) -> pl.DataType:
        """Return the data type of the column `name`."""
        if name in ("image", "error") or name in self.class_columns:
            return pl.String()
        return pl.Int64() if name == "frames" else pl.Float64()


def aggregate_posts(posts: pl.DataFrame, scores: pl.DataFrame, schema: ScoreSchema) -> pl.DataFrame:
    """Compute the output columns of each post.

    A post's numbers are the means over its images that could be scored, and its classes are the
    most probable by those means.

    Args:
        posts: Rows of `PostImages.posts`.
        scores: A row for each of `PostImages.names`.
        schema: The columns of `scores`.

    Returns:
        A row for each post, with the columns of `schema` and `image_count` before `error`.
    """
    # Most posts have one image, whose row is theirs. Only the others are grouped and averaged.
    result = scores.select(pl.all().gather(posts["images"].list.first()))
    result = result.with_columns(image_count=pl.col("prediction").is_not_null().cast(pl.Int64))
    result = result.with_row_index(_ROW_INDEX)
    indexed_posts = posts.select("images").with_row_index(_ROW_INDEX)
    post_image_pairs = indexed_posts.filter(pl.col("images").list.len() > 1).explode("images")
    if post_image_pairs.height:
        images = scores[post_image_pairs["images"]].with_columns(post_image_pairs[_ROW_INDEX])
        result = result.update(_average_images(images, schema), on=_ROW_INDEX, include_nulls=True)
    error = pl.concat_str(pl.lit(posts["error"]), "error", separator=" ", ignore_nulls=True)
    return result.select(*schema.columns[:-1], "image_count", error=error.replace("", None))


def _average_images(images: pl.DataFrame, schema: ScoreSchema) -> pl.DataFrame:
    """Reduce the image rows that share a `_ROW_INDEX` to one row for that post.

    Numbers are averaged, and each predicted class is the most probable by those means. Of the video
    columns, `frames` is summed and the lowest and highest scores are retained.
    """
    aggregations = {
        name: pl.col(name).mean()
        for name in schema.columns[1:-1]
        if name not in schema.class_columns
    }
    if schema.decimals is not None:
        aggregations = {name: mean.round(schema.decimals) for name, mean in aggregations.items()}
    if "frames" in schema.columns:
        aggregations |= {
            "frames": pl.col("frames").sum().replace(0, None),
            "score_low": pl.col("score_low").min(),
            "low_at": pl.col("low_at").sort_by("score_low", nulls_last=True).first(),
            "score_high": pl.col("score_high").max(),
            "high_at": pl.col("high_at").sort_by("score_high").last(),
        }
    is_scored = pl.col("prediction").is_not_null()
    posts = images.group_by(_ROW_INDEX).agg(
        image=pl.col("image").filter(is_scored | ~is_scored.any()),
        image_count=is_scored.sum().cast(pl.Int64),
        error=pl.col("error").drop_nulls().head(_MAX_ERRORS_PER_POST),
        **aggregations,
    )
    predicted_classes = {
        name: pl.concat_list(list(probabilities.values()))
        .list.arg_max()
        .replace_strict(range(len(probabilities)), list(probabilities), return_dtype=pl.String)
        for name, probabilities in schema.class_columns.items()
    }
    image_cells = [format_image_cell(paths) for paths in posts["image"].to_list()]
    return posts.with_columns(
        image=pl.Series(image_cells), error=pl.col("error").list.join(" "), **predicted_classes
    )
