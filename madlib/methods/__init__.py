"""The built-in methods. To add one, write its file here and put it in METHODS."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

from madlib.common.errors import InputError
from madlib.decoding.method import Method
from madlib.fusion import RULES, Rule
from madlib.methods.avcd import AVCD
from madlib.methods.cad import CAD
from madlib.methods.care import CaRe, CFSelect
from madlib.methods.dola import DoLa, MADDoLa
from madlib.methods.linear import LinearMethod
from madlib.methods.secret import SECRET
from madlib.methods.vcd import VCD, VCDExtended

MethodLike: TypeAlias = str | Rule | Method


def _from_fusion(name: str, title: str, colour: str, **options: Any) -> Method:
    return LinearMethod.of(RULES[name], name=name, title=title, colour=colour, takes_arrays=True, **options)


# The colours are from Okabe and Ito's palette and Tol's, which colour-blind readers can tell apart.
METHODS: dict[str, Method] = {
    method.name: method
    for method in [
        _from_fusion("base", "Base", "#555555", gamma=None, uses_weights=False),
        _from_fusion("mad", "MAD", "#D55E00"),
        _from_fusion("uniform", "Uniform", "#332288", uses_weights=False),
        _from_fusion("argmax", "Argmax", "#44AA99"),
        _from_fusion("no-audio-weight", "No audio weight", "#E69F00"),
        _from_fusion("no-video-weight", "No video weight", "#117733"),
        _from_fusion("no-joint-weight", "No joint weight", "#882255"),
        VCDExtended(),
        _from_fusion("single-stream", "Single stream", "#CC79A7", gamma=None),
        VCD(),
        AVCD(),
        CAD(),
        CFSelect(),
        CaRe(),
        SECRET(),
        DoLa(),
        MADDoLa(),
    ]
}
# The options of `record` that set a built-in method's alpha, each with that method.
ALPHA_OPTIONS = {f"{name.replace('-', '_')}_alpha": name for name in METHODS if hasattr(METHODS[name], "alpha")}


def as_method(method: MethodLike, **options: Any) -> Method:
    """The Method that a name, a rule or a Method stands for, with these options."""
    if isinstance(method, type):
        raise InputError(f"Give an instance of the method, as in {method.__name__}().")
    if isinstance(method, Method):
        found = method
    elif callable(method):
        found = LinearMethod.of(method)
    elif isinstance(method, str) and method in METHODS:
        found = METHODS[method]
    elif isinstance(method, Collection) and not isinstance(method, str):
        raise InputError(f"A {type(method).__name__} is not a method. A run takes replies as a Series, indexed by id.")
    else:
        raise InputError(f"Unknown method {method!r}. Choose from {', '.join(METHODS)}.")
    return found.with_options(**options)


def named_methods(methods: Any) -> dict[str, Any]:
    """A mapping as it is, or some methods each under its own name. A number tells namesakes apart."""
    if isinstance(methods, Mapping):
        return dict(methods)
    listed = [methods] if isinstance(methods, str | Method) or callable(methods) else list(methods)
    named = {}
    uses = Counter(list(METHODS))  # so that a user's function cannot pass for the built-in method of its name
    for method in listed:
        name = as_method(method).name
        if not isinstance(method, str) and method is not RULES.get(name):
            uses[name] += 1
            if uses[name] > 1:
                name = f"{name} ({uses[name]})"
        named[name] = method
    return named
