"""What tables, figures and widgets call things. Code and CSV files keep the short forms."""

GAMMA_SIGN = "\N{GREEK SMALL LETTER GAMMA}"
WORDS = {"v": "video", "a": "audio", "av": "both"}  # for the weights
WEIGHT_LABELS = {"w_av": "$w_{av}$", "w_v": "$w_v$", "w_a": "$w_a$"}
METHOD_NAMES = {
    "base": "Base",
    "mad": "MAD",
    "uniform": "Uniform",
    "argmax": "Argmax",
    "no-audio-weight": "No audio weight",
    "no-video-weight": "No video weight",
    "no-joint-weight": "No joint weight",
    "vcd-extended": "VCD-Extended",
    "single-stream": "Single stream",
    "vcd": "VCD",
    "avcd": "AVCD",
    "cad": "CAD",
    "cf-select": "CF-Select",
    "care": "CaRe",
    "secret": "SECRET",
    "dola": "DoLa",
    "mad-dola": "MAD + DoLa",
}


def method_name(method: str) -> str:
    return METHOD_NAMES.get(method, method)
