"""Any text as ASCII that pdflatex sets with no package."""

import unicodedata

from madlib.common.text import one_line

_GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi o pi rho varsigma sigma tau upsilon"
_CAPITALS = "A B Gamma Delta E Z H Theta I K Lambda M N Xi O Pi P - Sigma T Upsilon Phi X Psi Omega"
_MATH = {
    **{chr(0x3B1 + place): name for place, name in enumerate(f"{_GREEK} phi chi psi omega".split())},
    **{chr(0x391 + place): name for place, name in enumerate(_CAPITALS.split()) if name != "-"},
    **{"≥": "geq", "≤": "leq", "≠": "neq", "≈": "approx", "±": "pm", "∞": "infty", "·": "cdot", "÷": "div"},
    **{"→": "rightarrow", "←": "leftarrow", "↔": "leftrightarrow", "↑": "uparrow", "↓": "downarrow"},
    **{"♯": "sharp", "♭": "flat", "\N{MULTIPLICATION SIGN}": "times", "\N{MICRO SIGN}": "mu"},
}
_COMMANDS = {
    **{"\\": "textbackslash", "~": "textasciitilde", "^": "textasciicircum", "|": "textbar", "`": "textasciigrave"},
    **{"<": "textless", ">": "textgreater", "…": "dots", "°": "textdegree", "€": "texteuro", "£": "pounds"},
    **{"ß": "ss", "æ": "ae", "Æ": "AE", "œ": "oe", "Œ": "OE", "ø": "o", "Ø": "O", "ł": "l", "Ł": "L"},
    **{"\N{LATIN SMALL LETTER DOTLESS I}": "i", "¿": "textquestiondown", "¡": "textexclamdown"},
}
_SPELLINGS = {
    **{mark: f"\\{mark}" for mark in "&%$#_{}"},
    **{mark: f"{{{mark}}}" for mark in "[]*"},  # the \\ that ends a row would take these for its options
    **{sign: f"$\\{name}$" if len(name) > 1 else name for sign, name in _MATH.items()},
    **{sign: f"\\{name}{{}}" for sign, name in _COMMANDS.items()},
    **{"\N{MINUS SIGN}": "$-$", "\N{EN DASH}": "--", "\N{EM DASH}": "---", "\N{NO-BREAK SPACE}": "~"},
    **{"\N{LEFT SINGLE QUOTATION MARK}": "`", "\N{RIGHT SINGLE QUOTATION MARK}": "'", "“": "``", "”": "''"},
}
# By the code of the combining mark.
_ACCENTS = {
    **{0x300: "`", 0x301: "'", 0x302: "^", 0x303: "~", 0x304: "=", 0x306: "u", 0x307: ".", 0x308: '"'},
    **{0x30A: "r", 0x30B: "H", 0x30C: "v", 0x323: "d", 0x327: "c"},
}


def latex_text(text: object) -> str:
    return "".join(map(_latex_character, unicodedata.normalize("NFC", one_line(str(text)))))


def _latex_character(character: str) -> str:
    if character in _SPELLINGS or character.isascii():
        return _SPELLINGS.get(character, character)
    letter, *marks = list(unicodedata.normalize("NFD", character))
    if letter.isascii() and letter.isalpha() and len(marks) == 1 and ord(marks[0]) in _ACCENTS:
        return f"\\{_ACCENTS[ord(marks[0])]}{{{letter}}}"
    # pdflatex has no glyph for it, so it shows the code point. XeLaTeX and LuaLaTeX take it from the document's font.
    return rf"\ifdefined\Umathchar\symbol{{{ord(character)}}}\else{{[}}U+{ord(character):04X}{{]}}\fi{{}}"
