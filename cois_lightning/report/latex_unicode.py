"""Make text with any Unicode character compile under pdflatex."""

import re
import unicodedata

_NON_ASCII = re.compile("[^ -~]")
_REPLACEMENTS = {"\N{MINUS SIGN}": r"\ensuremath{-}"}
# What pdflatex typesets without packages: these symbols, and letters with one of these accents.
_SUPPORTED_SYMBOLS = frozenset(
    "ßæÆœŒøØłŁ¡¿£€§©®°±·…\N{MULTIPLICATION SIGN}\N{EN DASH}\N{EM DASH}\u2018\u2019“”"
)
_SUPPORTED_ACCENTED_LETTER = re.compile("[A-Za-z][\u0300-\u0304\u0306-\u0308\u030a-\u030c\u0327]")
_LAST_SUPPORTED_LETTER = "\N{LATIN SMALL LETTER Z WITH CARON}"


def guard_unicode_characters(latex: str) -> str:
    """Guard each character that would stop pdflatex with an error.

    Args:
        latex: One line of text, in which LaTeX's special characters are already escaped.

    Returns:
        Text that XeLaTeX and LuaLaTeX typeset unchanged. In place of a character that it lacks,
        pdflatex typesets its code point, such as `(U+4E2D)`.
    """
    return _NON_ASCII.sub(_guard_character, unicodedata.normalize("NFC", latex))


def _guard_character(match: re.Match[str]) -> str:
    """Return the LaTeX for one character outside printable ASCII."""
    character = match[0]
    if character in _REPLACEMENTS:
        return _REPLACEMENTS[character]
    is_accented_letter = character <= _LAST_SUPPORTED_LETTER and (
        _SUPPORTED_ACCENTED_LETTER.fullmatch(unicodedata.normalize("NFD", character))
    )
    if is_accented_letter or character in _SUPPORTED_SYMBOLS:
        return character
    code_point = f"(U+{ord(character):04X})"
    if unicodedata.category(character) in ("Cc", "Cs"):
        return code_point
    return rf"\ifdefined\Umathchar {character}\else{code_point}\fi{{}}"
