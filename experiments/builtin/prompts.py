"""The text prompts of the built-in model. The ratings in scenes.csv are model-labeled."""

from pathlib import Path

from cois_lightning.storage.records import read_columns

_SCENE_TABLE = read_columns(Path(__file__).with_name("scenes.csv"), "scene", "valence", "arousal")
SCENE_PROMPTS = [f"a photo of {scene}." for scene in _SCENE_TABLE.parse_column("scene", str)]
SCENE_VALENCES = _SCENE_TABLE.parse_column("valence", float)  # from -3 to 3
SCENE_AROUSALS = _SCENE_TABLE.parse_column("arousal", float)  # from 1 to 5

_TEMPLATES = ("a {} photo.", "this picture feels {}.")


def _make_prompts(adjectives: str) -> list[str]:
    """Insert each of the space-separated `adjectives` into each template."""
    return [
        template.format(adjective) for adjective in adjectives.split() for template in _TEMPLATES
    ]


INTENSE_PROMPTS = _make_prompts(
    "intense shocking thrilling alarming dramatic frantic violent stimulating tense"
)
CALM_PROMPTS = _make_prompts("calm relaxing quiet dull sleepy still serene boring gentle")
EMOTION_PROMPTS = {
    "amusement": _make_prompts("amusing funny playful silly cheerful"),
    "anger": _make_prompts("angry furious aggressive enraged hostile"),
    "awe": _make_prompts("awe-inspiring majestic breathtaking sublime wondrous"),
    "contentment": _make_prompts("content peaceful serene cosy relaxed"),
    "disgust": _make_prompts("disgusting gross revolting filthy repulsive"),
    "excitement": _make_prompts("exciting thrilling energetic exhilarating lively"),
    "fear": _make_prompts("frightening scary creepy terrifying sinister"),
    "sadness": _make_prompts("sad sorrowful lonely melancholy depressing"),
}
POSITIVE_EMOTIONS = ("amusement", "awe", "contentment", "excitement")
SMILING_PROMPTS = [
    "a photo of a smiling face.",
    "a person with a big smile.",
    "a laughing person.",
]
UNSMILING_PROMPTS = [
    "a photo of a serious face.",
    "a person who is not smiling.",
    "a frowning person.",
]
