"""`cois data select`: filter a table of posts by the polarity of their tags in a lexicon."""

import argparse
from collections import Counter
from pathlib import Path

from cois_lightning.cli.arguments import Subparsers
from cois_lightning.data.labels.lexicon import find_polar_words, read_lexicon, read_posts
from cois_lightning.storage.csv_writer import write_output_csv

_WORDS_COLUMN = "polar_words"
_POLARITY_COLUMN = "tag_polarity"


def add_parser(subparsers: Subparsers) -> None:
    """Register `cois data select`.

    Args:
        subparsers: The subcommands of `cois data`.
    """
    parser = subparsers.add_parser("select", help="select the posts that have a strongly polar tag")
    parser.add_argument(
        "posts", type=Path, help="a table with a row for each post and a column of tags"
    )
    parser.add_argument(
        "--lexicon",
        type=Path,
        required=True,
        help="the sentiment lexicon: MPQA clues, or a table with word and score columns",
    )
    parser.add_argument("--out", type=Path, required=True, help="the CSV file to write")
    parser.add_argument("--tags-column", metavar="NAME", help="the column that contains the tags")
    parser.add_argument(
        "--encoding",
        metavar="NAME",
        help="the encoding of a table of posts that is not Unicode, such as cp1252",
    )
    parser.add_argument(
        "--neutral",
        type=float,
        metavar="SCORE",
        help="the midpoint of the lexicon's scale (default: 0)",
    )
    parser.add_argument(
        "--strong",
        type=float,
        metavar="DISTANCE",
        help="the minimum distance of a polar word from the midpoint "
        "(default: over half of the lexicon's maximum)",
    )
    parser.set_defaults(run=_run_select)


def _run_select(args: argparse.Namespace) -> None:
    """Write the posts that have a polar tag, with their polar words and polarity."""
    lexicon = read_lexicon(args.lexicon, args.strong, args.neutral)
    posts, tags_column = read_posts(args.posts, args.tags_column, args.encoding)
    selected_posts = []
    for post in posts.rows.values():
        matched_words = find_polar_words(post[tags_column], lexicon)
        if not matched_words:
            continue
        polarities = {polarity for word in matched_words for polarity in lexicon[word]}
        added_cells = {
            _WORDS_COLUMN: ", ".join(matched_words),
            _POLARITY_COLUMN: "mixed" if len(polarities) > 1 else polarities.pop(),
        }
        selected_posts.append(post | added_cells)
    output_columns = list(dict.fromkeys([*posts.columns, _WORDS_COLUMN, _POLARITY_COLUMN]))
    write_output_csv(args.out, output_columns, selected_posts, args.posts, args.lexicon)

    print(f"The lexicon has {len(lexicon)} strongly polar words.")
    print(f"Kept {len(selected_posts)} of {len(posts.rows)} posts in {args.out}.")
    polarity_counts = Counter(post[_POLARITY_COLUMN] for post in selected_posts)
    for polarity, post_count in sorted(polarity_counts.items()):
        print(f"  {polarity}: {post_count}")
