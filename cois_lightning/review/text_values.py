"""Compare and rank text alphabetically, ignoring case."""

from functools import partial

import numpy as np
import polars as pl

from cois_lightning.storage.batches import map_batches

_KEY_BUDGET = 12_000_000  # characters of folded text in memory at once


def fold_case(texts: pl.Series) -> pl.Series:
    """Normalize texts for comparison: strip them, lowercase them and compose their accents.

    Args:
        texts: A string series.

    Returns:
        The normalized series.
    """
    folded_texts = texts.str.strip_chars().str.to_lowercase()
    if folded_texts.str.contains(r"[\p{M}\u1100-\u11ff]").any():  # combining marks and Hangul jamo
        folded_texts = folded_texts.str.normalize("NFC")
    if folded_texts.str.contains("[ßς]").any():
        folded_texts = folded_texts.str.replace_many(
            {"ß": "ss", "ς": "\N{GREEK SMALL LETTER SIGMA}"}
        )
    return folded_texts


def rank_texts(texts: pl.Series) -> pl.Series:
    """Return each text's dense alphabetical rank from 1, or null where it is blank.

    A folded copy of a column of long posts would double its memory. The texts are therefore ranked
    by a prefix, and only the rows that tie are compared on the characters that follow.

    Args:
        texts: A string series.

    Returns:
        An integer series of the same length.
    """
    # A rank is the number of smaller texts, so resolving one tie changes no other rank.
    ranks = np.zeros(len(texts), np.uint32)
    row_indices = np.arange(len(texts), dtype=np.uint32)
    offset = 0
    while len(row_indices):
        key_length = max(_KEY_BUDGET // len(row_indices), 1)
        extract_keys = partial(_slice_folded, texts, offset, key_length)
        keys = map_batches(extract_keys, pl.Series(row_indices))
        may_continue = (keys.str.len_chars() == key_length).to_numpy()
        order = keys.arg_sort().to_numpy()
        order = order[np.argsort(ranks[row_indices[order]], kind="stable")]
        row_indices = row_indices[order]
        # A tie is equal in the earlier characters, and a run also in this key.
        starts_tie = np.ones(len(row_indices), bool)
        starts_tie[1:] = np.diff(ranks[row_indices]) != 0
        keys = keys.gather(order)
        starts_run = starts_tie | keys.ne_missing(keys.shift()).to_numpy()
        del keys
        ranks[row_indices] += _find_run_starts(starts_run) - _find_run_starts(starts_tie)
        is_unique = starts_run & np.append(starts_run[1:], True)
        row_indices = np.sort(row_indices[~is_unique & may_continue[order]])
        offset += key_length
    is_blank = ~texts.str.contains(r"\S")
    return pl.Series(ranks).set(is_blank, None).rank("dense")


def _find_run_starts(is_start: np.ndarray) -> np.ndarray:
    """Return for each element the index of the last True in `is_start` at or before it."""
    return np.maximum.accumulate(np.arange(len(is_start), dtype=np.uint32) * is_start)


def _slice_folded(
    texts: pl.Series, offset: int, key_length: int, row_indices: pl.Series
) -> pl.Series:
    """Return a substring of each of the `texts` at `row_indices`, as a sort key.

    Each text is first normalized by `fold_case` (stripped and lowercased). The substring starts at
    character `offset` and has up to `key_length` characters, so it is "" past the text's end.
    """
    # The concatenation copies the slices, which would otherwise keep the entire texts allocated.
    return fold_case(texts.gather(row_indices)).str.slice(offset, key_length) + ""
