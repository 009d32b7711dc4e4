"""The rules by which one reference matches files."""

import filecmp
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from enum import StrEnum
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from cois_lightning.data.file_selection import VIDEO_SUFFIXES
from cois_lightning.data.resolver.file_index import (
    LONG_ID,
    NUMBERED_STEM,
    FileIndex,
    PathSuffixLookup,
    sanitize_upload_stem,
)
from cois_lightning.data.resolver.references import Reference, parse_path, parse_reference
from cois_lightning.errors import format_truncated_list

_MAX_CANDIDATES = 16  # beyond which a name is ambiguous without ranking its files
_MAX_FILES_PER_POST = 1000
# The ranks of how closely a file's name matches a reference.
_SAME_NAME = 3
_SAME_STEM = 2
_SAME_NUMBER = 1  # the stems differ only in leading zeros

_ROUNDED_ID = re.compile(r"\d([.,]\d+)?[eE]\+?\d\d|\d{15}0+")
_CASE_SENSITIVE_ID = re.compile(r"(?=.+[a-z][A-Z])[A-Za-z0-9_-]{10,}")  # such as a shortcode
_UPLOAD_STEM = re.compile(r"[0-9a-f]{8}-(.+)")
_TIMESTAMP = re.compile(r"(\d{4}-\d\d-\d\d)[t ](\d\d):(\d\d):(\d\d)(?:\.0+)?(?:z|\+00:00| utc)?")


class Rule(StrEnum):
    """The rule by which a reference matched. The values appear in the log."""

    PATH = "path"
    MANIFEST = "download manifest"
    ENDING = "path ending"
    NAME = "file name"
    POST_ID = "post id"
    UPLOAD = "upload name"


class Match(NamedTuple):
    """What one reference refers to, before it is compared with the others in its column.

    Attributes:
        paths: Its files.
        rule: The rule that found them.
        identity: What distinguishes it from a different reference to a file of the same name. It
            is "" if the reference states the file's location, so that no other file could be meant.
        suffix: The suffix that it spells, if that may differ from the file's.
        error: Why it has no file, or lacks one.
        is_ambiguous: Whether the error is an ambiguity, and not simply a missing file.
        siblings: Those of `paths` that were added for their similar names, beside files that
            fit the reference more closely. They are dropped if another reference names them.
    """

    paths: Sequence[str] = ()
    rule: Rule | None = None
    identity: str = ""
    suffix: str = ""
    error: str | None = None
    is_ambiguous: bool = False
    siblings: Sequence[str] = ()


class Matcher:
    """Matches references to files, applying the rules in order from the strictest.

    Args:
        index: The files.
        table_directory: The table's directory, which its paths may be relative to.
        any_directory: Let a path match a file of its name in any directory, as a URL does.
        single_files: Disable the rules that match a post's id to several files.
    """

    def __init__(
        self,
        index: FileIndex,
        table_directory: Path | None = None,
        any_directory: bool = False,
        single_files: bool = False,
    ) -> None:
        self.index = index
        self._any_directory = any_directory
        self._single_files = single_files
        self._is_directory = lru_cache(1024)(os.path.isdir)
        self._base_directories: list[str] = []
        if index.root is not None:
            root = index.root.resolve()
            bases = dict.fromkeys([(table_directory or root).resolve(), root.parent, Path.cwd()])
            self._base_directories = [str(base) for base in bases if base != root]

    def match(self, text: str) -> Match:
        """Match one reference to files.

        Args:
            text: A path, a URL or an id.

        Returns:
            Its files, or an error if it is missing or ambiguous.
        """
        path = self.index.find_exact(text)
        if path is not None:
            return Match([path], Rule.PATH)
        downloads = self.index.manifest.get(text)
        if downloads is not None:
            paths = [path for path in downloads if path is not None]
            failure = f"An image of {text} was not downloaded, according to .metadata.json."
            error = failure if len(paths) < len(downloads) else None
            return Match(paths, Rule.MANIFEST if paths else None, error=error)
        reference = parse_reference(text)
        named_file = self._find_from_other_base(text) if reference.origin is None else None
        path = self._find_below_root(named_file) if named_file else None
        if path:
            return Match([path], Rule.PATH)
        match = self._match_by_name(text, reference) or self._match_by_alias(text, reference)
        if match is None:
            return self._make_missing_match(text, reference)
        if match.paths and _CASE_SENSITIVE_ID.fullmatch(text) and text not in match.paths[0]:
            match = match._replace(identity=text)
        if named_file and match.paths and not self._is_duplicate(named_file, match.paths[0]):
            return _make_ambiguous_match(
                f"{text} exists outside the images' root {self.index.root}, and is another file "
                f"than {match.paths[0]} inside it. Check the root."
            )
        return match

    def _find_from_other_base(self, text: str) -> str | None:
        """Resolve the relative path `text` against directories other than the image root.

        These are the table's directory, the root's parent and the working directory.

        Returns:
            The absolute path of the first existing file, or None if there is none or `text` has no
            directory component.
        """
        directory, _, name = text.replace("\\", "/").rpartition("/")
        for base in self._base_directories if directory else ():
            path = f"{base}/{directory}/{name}"
            if self._is_directory(f"{base}/{directory}") and os.path.isfile(path):  # noqa: PTH113
                return path
        return None

    def _find_below_root(self, file: str) -> str | None:
        """Return the path of `file` relative to the root, or None if it lies outside."""
        path = self.index.find_exact(file)
        return path if path and self.index.is_below_root(path) else None

    def _is_duplicate(self, file: str, path: str) -> bool:
        """Return whether `file` has the same bytes as `path`, which is relative to the root."""
        assert self.index.root
        try:
            return filecmp.cmp(file, self.index.root / path, shallow=False)
        except OSError:
            return False

    def _match_by_name(self, text: str, reference: Reference) -> Match | None:
        """Match a reference by its stem and, if it has no suffix, as the id of a post's files.

        A post's files have names such as `ID_1.jpg`. `text` is the unparsed `reference`.

        Returns:
            The files or an ambiguity error, or None if no file matches.
        """
        match = self._match_stem(text, reference)
        if reference.suffix or self._single_files or (match and match.error):
            return match
        numbered = self._find_post_files(self.index.by_post_id, reference)
        embedded = []
        if LONG_ID.fullmatch(reference.stem):
            embedded = self._find_post_files(self.index.by_embedded_id, reference)
        if match is None:
            match = _match_post_files(text, reference, numbered or embedded)
        if match is None or match.error:
            return match
        # Beside ID.jpg, ID_2.jpg is the post's too, but ID-1.jpg is how downloads are renamed.
        candidates = [path for path in numbered if _split_number(path)[0] == "_"] + embedded
        directory = _get_directory(match.paths[0])
        stems = {parse_path(path).stem for path in match.paths}
        siblings = _drop_video_posters(
            [
                path
                for path in dict.fromkeys(candidates)
                if _get_directory(path) == directory and parse_path(path).stem not in stems
            ]
        )
        if not siblings:
            return match
        return match._replace(paths=[*match.paths, *siblings], rule=Rule.POST_ID, siblings=siblings)

    def _match_stem(self, text: str, reference: Reference) -> Match | None:
        """Match `reference`, whose unparsed form is `text`, to one file by its stem.

        A file with the same suffix is preferred, then one with any suffix, then one whose stem
        differs only in leading zeros.

        Returns:
            The file, an ambiguity error if several fit equally well, or None if none fits.
        """
        best: tuple[int, Rule, list[str]] | None = None
        for rule, paths in self._iter_candidates(self.index.by_stem, reference, _MAX_CANDIDATES):
            if len(paths) > _MAX_CANDIDATES and best is None:
                return _make_multiple_files_match(text, paths[:3])
            ranks = [_rank_candidate(reference, parse_path(path)) for path in paths]
            top_rank = max(ranks)
            best_rank = best[0] if best else 0
            if top_rank > best_rank:
                ranked_paths = zip(paths, ranks, strict=True)
                best = (top_rank, rule, [path for path, rank in ranked_paths if rank == top_rank])
            if top_rank == _SAME_NAME or (best and not reference.suffix):
                break
        if best is None:
            return None
        rank, rule, paths = best
        if len(paths) > 1:
            paths = _drop_video_posters(_prefer_same_case(text, paths))
        if len(paths) > 1:
            return _make_multiple_files_match(text, paths)
        file = parse_path(paths[0])
        location = file.directories
        if self.index.root is None:  # such paths have no fixed start, so any ending locates one
            location = location[max(0, len(location) - len(reference.directories)) :]
        is_located = location == reference.directories
        if is_located and reference.origin is None and rank >= _SAME_STEM:
            other_suffix = "" if rank == _SAME_NAME else reference.suffix
            return Match(paths, Rule.PATH if self.index.root else rule, "", other_suffix)
        return Match(paths, rule, _get_identity(reference), reference.suffix)

    def _iter_candidates(
        self, lookup: PathSuffixLookup, reference: Reference, limit: int
    ) -> Iterator[tuple[Rule, list[str]]]:
        """Yield each rule with the files that it finds in `lookup` for the reference's stem.

        The strictest rule comes first, and rules without files are skipped. A list has at most
        `limit + 1` files, so that the caller can detect more than `limit`.
        """
        if reference.directories and not any(lookup.find(reference.stem, (), False)):
            return
        for rule, directories, is_full_path in self._iter_locations(reference):
            paths = list(islice(lookup.find(reference.stem, directories, is_full_path), limit + 1))
            if paths:
                yield rule, paths

    def _iter_locations(self, reference: Reference) -> Iterator[tuple[Rule, Sequence[str], bool]]:
        """Yield the directories in which to look for a reference's file, from the strictest.

        Yields:
            The rule to report, the names of the file's innermost directories, and whether those
            must be all of its directories.
        """
        directories = reference.directories
        if reference.suffix:
            yield Rule.PATH if reference.origin is None else Rule.ENDING, directories, True
        yield Rule.ENDING if directories else Rule.NAME, directories, False
        # A directory that exists is never dropped: cats/1.jpg is not 1.jpg or dogs/1.jpg.
        starts = [
            start
            for start in range(1, len(directories) + 1)
            if directories[start - 1] not in self.index.directory_names
        ]
        for start in starts:
            yield Rule.ENDING, directories[start:], True
        if reference.origin is not None or self._any_directory:
            for start in starts:
                yield Rule.NAME, directories[start:], False

    def _find_post_files(self, lookup: PathSuffixLookup, reference: Reference) -> list[str]:
        """Return the files that `lookup` has for a post's id, in order of their numbers."""
        candidates = self._iter_candidates(lookup, reference, _MAX_FILES_PER_POST)
        _, paths = next(candidates, (None, []))
        return sorted(paths, key=lambda path: (_split_number(path)[1], path))

    def _match_by_alias(self, text: str, reference: Reference) -> Match | None:
        """Match the names that Label Studio gives to uploads, and instaloader to a post's files.

        Label Studio prefixes 8 hexadecimal digits, and instaloader names files by their timestamp.

        Returns:
            The files or an ambiguity error, or None if neither naming scheme matches a file.
        """
        if timestamp := _TIMESTAMP.fullmatch(reference.stem):
            stem = "{}_{}-{}-{}_utc".format(*timestamp.groups())
            return self._match_by_name(text, reference._replace(stem=stem))
        upload = _UPLOAD_STEM.fullmatch(reference.stem)
        if not (upload and reference.suffix):
            return None
        candidates = self.index.by_upload_stem.find(sanitize_upload_stem(upload[1]), (), False)
        paths = list(islice(candidates, _MAX_CANDIDATES))
        paths = [path for path in paths if parse_path(path).suffix == reference.suffix]
        if len(paths) > 1:
            return _make_multiple_files_match(text, paths)
        return Match(paths, Rule.UPLOAD, _get_identity(reference)) if paths else None

    def _make_missing_match(self, text: str, reference: Reference) -> Match:
        """Return the match of a reference without a file, whose error gives the likely cause."""
        if _ROUNDED_ID.fullmatch(text):
            return _make_ambiguous_match(
                f"a spreadsheet has rounded the id {text}. Import the ids again, as text."
            )
        remark = "" if reference.origin is None else " COIS downloads no images."
        return Match(error=f"{text:.300} is missing.{remark}")


def _match_post_files(text: str, reference: Reference, files: list[str]) -> Match | None:
    """Match a post's id to `files`, which are named after it, such as `ID_1.jpg` and `ID_2.jpg`.

    Returns:
        None if `files` is empty. An ambiguity error if they lie in several directories, repeat a
        stem or number more than 1,000. Otherwise the files, without the posters of videos.
    """
    if not files:
        return None
    paths = _drop_video_posters(files)
    stems = {parse_path(path).stem for path in paths}
    is_one_post = len(set(map(_get_directory, paths))) == 1 and len(stems) == len(paths)
    if not is_one_post or len(files) > _MAX_FILES_PER_POST:
        return _make_multiple_files_match(text, paths)
    return Match(paths, Rule.POST_ID, _get_identity(reference))


def _rank_candidate(reference: Reference, file: Reference) -> int:
    """Rank how closely the name of a `file` that was found by stem matches `reference`.

    Returns:
        3 for the same stem and suffix, and 2 for the same stem. Stems that differ in leading zeros
        give 1 if `reference` has no suffix, and otherwise 0, which is no match.
    """
    if file.stem != reference.stem:
        return 0 if reference.suffix else _SAME_NUMBER
    return _SAME_NAME if file.suffix == reference.suffix else _SAME_STEM


def _get_identity(reference: Reference) -> str:
    """Return a key that distinguishes references: the URL origin, directories and stem."""
    return "/".join([reference.origin or "", *reference.directories, reference.stem])


def _get_directory(path: str) -> tuple[str, ...]:
    """Return the normalized directory names of `path`."""
    return parse_path(path).directories


def _split_number(path: str) -> tuple[str, int]:
    """Return the separator and the number at the end of a file's stem, or ("", 0)."""
    match = NUMBERED_STEM.fullmatch(parse_path(path).stem)
    return (match[2], int(match[3])) if match else ("", 0)


def _prefer_same_case(text: str, paths: list[str]) -> list[str]:
    """Return those of `paths` whose stem occurs in `text` with the same letter case.

    `paths` is returned unchanged if none does, or if they differ in more than letter case.
    """
    if len({path.casefold() for path in paths}) > 1:
        return paths
    return [path for path in paths if Path(path).stem in text] or paths


def _drop_video_posters(paths: list[str]) -> list[str]:
    """Drop each still image that has a video of the same stem beside it."""
    suffixes = defaultdict(set)
    files = [parse_path(path) for path in paths]
    for file in files:
        suffixes[file.directories, file.stem].add(file.suffix)
    return [
        path
        for path, file in zip(paths, files, strict=True)
        if file.suffix in VIDEO_SUFFIXES
        or suffixes[file.directories, file.stem].isdisjoint(VIDEO_SUFFIXES)
    ]


def _make_multiple_files_match(text: str, paths: Sequence[str]) -> Match:
    """Return the ambiguous match of a reference that could mean any of `paths`."""
    return _make_ambiguous_match(
        f"'{text}' could be any of {format_truncated_list(paths)}. Give its full path."
    )


def _make_ambiguous_match(error: str) -> Match:
    """Return a match without files, whose `error` describes an ambiguity."""
    return Match(error=error, is_ambiguous=True)
