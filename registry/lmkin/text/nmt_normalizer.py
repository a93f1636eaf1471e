"""sentencepiece's `nmt_nfkc` normalisation, as steps for `tokenizers`.

sentencepiece applies the longest rule of its table at each place. `Precompiled` has the same table but applies the
shortest rule to a whole grapheme, and loses the rest of it. So it is given one character at a time here, and the rules
for several characters, which are Unicode's compositions, follow as a second step.
"""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence

from tokenizers import Regex, normalizers

_BREAK = "\x01"  # Ends a grapheme, and the table deletes it.
_ESCAPE = "\ufdd0"  # A noncharacter, which the table leaves alone.
_PRIVATE_USE = 0xE000
_JOINS_PREVIOUS = r"[\p{M}\x{200c}\x{200d}\x{e33}\x{eb3}\x{ff9e}\x{ff9f}\x{1160}-\x{11ff}]"
_HANGUL_SYLLABLE = r"[\x{1100}-\x{1112}][\x{1161}-\x{1175}][\x{11a8}-\x{11c2}]?"


def escaped(text: str) -> str:
    return "".join(char if char.isascii() and char.isalnum() else rf"\x{{{ord(char):x}}}" for char in text)


def nmt_nfkc(table: bytes, user_defined: Sequence[str]) -> list[normalizers.Normalizer]:
    """User-defined pieces escape the table, so those that it would change pass through it under an alias."""
    apply_table = normalizers.Precompiled(table)
    shielded = [_ESCAPE, *(piece for piece in user_defined if apply_table.normalize_str(piece) != piece)]
    aliases = [(piece, _ESCAPE + chr(_PRIVATE_USE + index)) for index, piece in enumerate(shielded)]
    return [
        *(normalizers.Replace(piece, alias) for piece, alias in aliases),
        normalizers.Replace(Regex(rf"(?:\r|[\s\S](?={_JOINS_PREVIOUS}))\K"), _BREAK),
        apply_table,
        normalizers.Replace(Regex(rf"(?:{_compositions()}|[\s\S](?={_JOINS_PREVIOUS}))\K"), _BREAK),
        normalizers.NFC(),
        normalizers.Replace(_BREAK, ""),
        *(normalizers.Replace(alias, piece) for piece, alias in reversed(aliases)),
    ]


def _compositions() -> str:
    """Matches a fully decomposed character. Unlike NFC, the table neither reorders marks nor adds to a composed one."""
    bases = defaultdict(list)
    for char in map(chr, range(0xC0, 0x12000)):
        if unicodedata.decomposition(char) and unicodedata.is_normalized("NFC", char):
            parts = unicodedata.normalize("NFD", char)
            if len(parts) > 1:
                bases[parts[1:]].append(parts[0])
    longest_first = sorted(bases, key=lambda marks: (-len(marks), marks))
    sequences = "|".join(f"[{escaped(''.join(bases[marks]))}]{escaped(marks)}" for marks in longest_first)
    return rf"(?=[\s\S]{_JOINS_PREVIOUS})(?:{sequences}|{_HANGUL_SYLLABLE})"
