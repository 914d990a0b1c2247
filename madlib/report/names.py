"""What tables, figures and widgets call things. Code and CSV files keep the short forms."""

from madlib.methods import METHODS

GAMMA_SIGN = "\N{GREEK SMALL LETTER GAMMA}"
WORDS = {"v": "video", "a": "audio", "av": "both"}  # for the weights
WEIGHT_LABELS = {"w_av": "$w_{av}$", "w_v": "$w_v$", "w_a": "$w_a$"}
METHOD_NAMES = {name: method.title or name for name, method in METHODS.items()}


def method_name(method: str) -> str:
    return METHOD_NAMES.get(method, method)
