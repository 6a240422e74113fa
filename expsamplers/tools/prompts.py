"""Prompts: the user's, and the built-in ones."""

from pathlib import Path

CALIBRATION_PROMPTS = (
    "a red fox in deep snow, wildlife photograph",
    "portrait of an old fisherman, window light",
    "a neon-lit street on a rainy night",
    "watercolour of a village by a lake",
    "a bowl of noodle soup, seen from above",
    "an armoured knight, fantasy concept art",
    "a minimalist living room with a green sofa",
    "anime girl on a bicycle under cherry trees",
    "sand dunes at sunrise, aerial view",
    "a white sports car, studio product shot",
    "pencil sketch of a cathedral",
    "a crowd at a colourful fruit market",
    "macro photograph of a bee on lavender",
    "a space station orbiting a ringed planet",
    "flat vector logo of an owl",
    "oil painting of a ship in a storm",
)

# Kept apart, so that a calibration is never judged on the prompts that it was fitted on.
COMPARISON_PROMPTS = (
    "a tabby cat asleep on a pile of books",
    "a woman in a yellow raincoat, street photograph",
    "a glacier lake below jagged peaks",
    "a clay robot watering a cactus",
    "art nouveau poster of a peacock",
    "a slice of cherry cake on a blue plate",
    "an abandoned factory overgrown with ivy",
    "a dragon above a burning castle, digital painting",
)


def read_prompts(path: Path) -> list[str]:
    """One prompt a line. Blank lines and the space around a prompt do not count."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8") from error
    if "\0" in text:
        raise ValueError(f"{path} holds NUL characters, as UTF-16 and binary files do; save it as UTF-8 text")
    prompts = [line.strip() for line in text.split("\n") if line.strip()]
    if not prompts:
        raise ValueError(f"{path} holds no prompts")
    return prompts
