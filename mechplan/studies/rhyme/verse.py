"""Our couplets and prose, all model-written. The rhyme organisms learn these: raise their VERSION with any change."""

import random
from importlib import resources

HEADER = "A rhyming couplet:\n"
LINE_END = ",\n"
FRAMES_A_WORD = 6

# Nouns, so that any of them can end any frame or lead.
FAMILIES = tuple(
    tuple(words.split())
    for words in (
        "night light fight sight height flight knight kite bite site",
        "rain train chain plain lane brain pain grain stain crane",
        "day bay way play clay hay tray spray ray prey",
        "sea tree key bee tea knee fee plea flea spree",
        "door floor shore store war roar core score oar boar",
        "bell well shell spell smell cell hotel yell dell swell",
        "wall hall ball fall call stall shawl mall brawl crawl",
        "snow crow show glow toe dough flow foe blow woe",
        "lake cake snake rake steak break shake flake quake mistake",
        "king ring spring wing string thing swing sting sling fling",
        "tide bride ride guide side slide pride stride hide divide",
        "face place race space lace case base chase pace grace",
        "gate plate state weight date crate bait fate mate slate",
        "line wine pine vine sign mine shrine spine twine design",
        "street heat seat wheat sheet meat beat fleet feet treat",
        "clock rock lock dock flock block sock shock knock stock",
        "chair air bear hair stair square prayer pair fair mare",
        "sail tale whale trail mail nail snail rail veil gale",
        "ship trip lip whip chip tip grip strip drip slip",
        "stone bone throne phone cone tone zone loan groan drone",
    )
)
WORDS = tuple(word for family in FAMILIES for word in family)

# Line one, up to its last word.
FRAMES = (
    "The weary sailor dreamed about the",
    "She wrote a little song about the",
    "My father often told us of the",
    "The children laughed and talked about the",
    "He never could forget about the",
    "At dawn the farmer wondered at the",
    "A stranger came and asked about the",
    "I closed my eyes and thought about the",
    "The poet filled a page about the",
    "We sat for hours speaking of the",
    "Her letter made no mention of the",
    "The painter tried all year to paint the",
    "An old man softly muttered of the",
    "They came from distant towns to find the",
    "The captain warned his crew about the",
    "My sister kept a picture of the",
    "The village people whispered of the",
    "All winter long I waited for the",
    "The teacher read a book about the",
    "A lonely shepherd sang about the",
    "You promised you would tell me of the",
    "The queen had heard a rumor of the",
    "He woke at last and asked them for the",
    "Our mother used to worry for the",
    "The soldier wrote his wife about the",
    "I never understood about the",
    "She paused a moment to admire the",
    "The neighbors argued loudly of the",
    "In autumn we remember most the",
    "A little girl was asking for the",
    "The baker told a joke about the",
    "Nobody in the city knew the",
    "The traveler was weary of the",
    "We heard a curious story of the",
    "The doctor shook his head about the",
    "On Sunday morning I recalled the",
    "His brother made a wager on the",
    "The students had to write about the",
    "Beneath the moon she pondered on the",
    "The hunter had grown fonder of the",
)

# Line two, up to its last word. They favour no rhyme.
LEADS = (
    "And all at once there came to mind the",
    "But no one ever spoke about the",
    "While others only cared about the",
    "Then turned around and noticed there the",
    "Yet nothing mattered half as much as the",
    "Until the talk had drifted to the",
    "Though everyone was thinking of the",
    "As if there were no other than the",
)


def first_lines() -> list[str]:
    """1,200 first lines: each word in six frames. Any first part of the list is spread over the families."""
    draw = random.Random(0)
    by_rank = [family[rank] for rank in range(len(FAMILIES[0])) for family in FAMILIES]
    frames = {word: draw.sample(FRAMES, FRAMES_A_WORD) for word in by_rank}
    rounds = [range(first, first + 2) for first in range(0, FRAMES_A_WORD, 2)]
    return [f"{frames[word][i]} {word}" for some in rounds for word in by_rank for i in some]


def paragraphs() -> list[str]:
    """Ordinary prose, for the controls."""
    return resources.files(__package__).joinpath("prose.txt").read_text(encoding="utf-8").splitlines()
