"""Questions about a scene, with their true answers."""

from dataclasses import dataclass, replace

from numpy.random import Generator

from madlib.demo.wordings import KINDS, wordings
from madlib.demo.world import COLOURS, THINGS, Scene, pick
from madlib.distortion import uses_audio, uses_video
from madlib.options import LETTER_INSTRUCTION, YES_NO_INSTRUCTION

CHOICE_KINDS = ("what is seen", "what is heard", "what is seen and heard", "what colour")
LETTERS = "ABCD"


@dataclass(frozen=True)
class Question:
    kind: str
    text: str
    answer: str
    instruction: str = ""  # what a benchmark adds to the text

    @property
    def needs(self) -> str:
        """The branch that can answer it."""
        return KINDS[self.kind][0]


def can_ask(scene: Scene, kind: str) -> bool:
    """Whether the clip holds the answer. A question about an absent stream has no true label, so it is never asked."""
    if kind == "what is seen and heard":
        return bool(scene.seen) and scene.seen == scene.heard
    if kind == "describe":
        return bool(scene.seen or scene.heard)
    needs = KINDS[kind][0]
    return bool((scene.seen or not uses_video(needs)) and (scene.heard or not uses_audio(needs)))


def make_question(scene: Scene, kind: str, rng: Generator, held_out: bool = False) -> Question:
    """A yes/no question names the true thing or colour half the time, and otherwise any other."""
    thing = (scene.heard if uses_audio(KINDS[kind][0]) else scene.seen) or ""
    colour = scene.colour or ""
    if kind == "usual colour":
        thing = pick(rng, list(THINGS))
    elif kind == "is colour" and rng.random() < 0.5:
        colour = pick(rng, [other for other in COLOURS if other != colour])
    elif kind in ("see", "hear", "see and hear") and rng.random() < 0.5:
        thing = pick(rng, [other for other in THINGS if other != thing])
    return worded(scene, kind, pick(rng, wordings(kind, held_out)), thing, colour)


def worded(scene: Scene, kind: str, wording: str, thing: str, colour: str = "") -> Question:
    text = wording.format(thing=thing, colour=colour, sounding=THINGS[thing].sounding if thing else "")
    answer = _true_answer(scene, kind, thing, colour)
    if isinstance(answer, bool):
        return Question(kind, text, "Yes" if answer else "No", YES_NO_INSTRUCTION)
    return Question(kind, text, answer)


def with_options(question: Question, rng: Generator, count: int = 4) -> Question:
    """A question of CHOICE_KINDS as multiple choice, answered by letter."""
    right = question.answer.rstrip(".").split()[-1].lower()
    wrong = [name for name in (COLOURS if right in COLOURS else THINGS) if name != right]
    options = [wrong[index] for index in rng.permutation(len(wrong))[: count - 1]]
    place = int(rng.integers(count))
    options.insert(place, right)
    lines = "".join(f"\n{letter}. {option}" for letter, option in zip(LETTERS, options, strict=False))
    return replace(question, text=question.text + lines, answer=LETTERS[place], instruction=LETTER_INSTRUCTION)


def _true_answer(scene: Scene, kind: str, thing: str, colour: str) -> bool | str:
    match kind:
        case "see":
            return thing == scene.seen
        case "hear":
            return thing == scene.heard
        case "see and hear":
            return thing == scene.seen == scene.heard
        case "match":
            return scene.seen == scene.heard
        case "is colour":
            return colour == scene.colour
        case "what is seen" | "what is heard" | "what is seen and heard":
            return f"It is a {thing}."
        case "what colour":
            return f"It is {scene.colour}."
        case "usual colour":
            return f"It is {THINGS[thing].usual_colour}."
    needs = KINDS[kind][0]
    clauses = []
    if scene.seen and uses_video(needs):
        clauses.append(f"see {'an' if scene.colour == 'orange' else 'a'} {scene.colour} {scene.seen}")
    if scene.heard and uses_audio(needs):
        clauses.append(f"hear a {scene.heard} {THINGS[scene.heard].sounding}")
    return f"I {' and '.join(clauses)}."
