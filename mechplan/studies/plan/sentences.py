"""Our two sets of items. A model wrote them before anything was measured, and none was dropped for its result."""

JOBS_OPENING = "Someone who checks a firm's books is an auditor. Someone who cuts hair is a barber. Someone who"
# For each lead, each goal with two clues.
JOBS = {
    " an": {
        "architect": ("designs buildings", "draws the plans for new houses"),
        "engineer": ("designs bridges and machines", "works out how to build engines"),
        "artist": ("makes works of art", "shows drawings in a gallery"),
        "actor": ("plays roles in films", "performs in plays on the stage"),
        "astronaut": ("travels into space", "lives on the space station"),
        "accountant": ("prepares tax returns", "keeps financial records"),
        "electrician": ("installs wiring in homes", "repairs sockets and fuses"),
        "author": ("writes books", "has published several novels"),
        "athlete": ("competes in sports", "trains for the Olympics"),
        "astronomer": ("studies the stars", "observes planets through a telescope"),
        "archaeologist": ("digs up ancient ruins", "studies buried artifacts"),
        "economist": ("studies markets and inflation", "forecasts the growth of trade"),
        "editor": ("corrects manuscripts for a publisher", "decides what a newspaper prints"),
        "optician": ("fits and sells glasses", "makes lenses for spectacles"),
        "inventor": ("creates new devices", "holds patents for new gadgets"),
        "umpire": ("calls strikes in baseball", "enforces the rules in cricket"),
        "undertaker": ("arranges funerals", "prepares the dead for burial"),
        "interpreter": ("translates speech as it is spoken", "helps foreigners talk in court"),
        "illustrator": ("draws the pictures in books", "does the drawings for children's stories"),
        "auctioneer": ("sells goods to the highest bidder", "takes bids with a hammer"),
        "acrobat": ("does flips in a circus", "swings on the trapeze"),
        "ambassador": ("represents a country abroad", "runs an embassy"),
        "explorer": ("travels to unknown lands", "leads expeditions to find new places"),
        "archer": ("shoots with a bow", "fires arrows at a target"),
    },
    " a": {
        "doctor": ("treats sick people", "diagnoses illnesses"),
        "teacher": ("gives lessons in a school", "helps children learn in class"),
        "pilot": ("flies planes", "sits in the cockpit of a jet"),
        "farmer": ("grows crops", "raises cows and harvests wheat"),
        "baker": ("makes bread", "sells fresh loaves and cakes"),
        "lawyer": ("defends clients in court", "gives legal advice"),
        "dentist": ("fixes teeth", "fills cavities"),
        "plumber": ("repairs leaking pipes", "unblocks sinks and toilets"),
        "chef": ("runs a restaurant's kitchen", "creates dishes for a menu"),
        "nurse": ("cares for patients on a ward", "assists doctors in a hospital"),
        "carpenter": ("builds things out of wood", "makes tables and cabinets"),
        "mechanic": ("repairs cars", "changes brakes in a garage"),
        "singer": ("performs songs", "uses their voice in a band"),
        "soldier": ("serves in the army", "fights in wars"),
        "librarian": ("lends out books", "works in a library"),
        "photographer": ("takes pictures for a living", "brings a camera to weddings"),
        "journalist": ("reports the news", "writes articles for newspapers"),
        "firefighter": ("puts out fires", "rescues people from burning buildings"),
        "poet": ("writes verse", "composes sonnets"),
        "tailor": ("makes suits to measure", "alters clothes to fit"),
        "sailor": ("works on a ship", "steers a yacht across the sea"),
        "butcher": ("cuts and sells meat", "sells sausages and steaks"),
        "gardener": ("looks after lawns and flowers", "pulls weeds and prunes roses"),
        "waiter": ("serves food in a restaurant", "takes orders from diners"),
    },
}

AMOUNTS_OPENING = (
    "The salt cellar is nearly empty: we do not have much salt. "
    "The stamp album is nearly empty: we do not have many stamps."
)
AMOUNTS = {
    " much": {
        "water": ("The well is nearly dry", "The reservoir is very low"),
        "money": ("The bank account is nearly empty", "Our savings are almost spent"),
        "time": ("The deadline is in an hour", "The train leaves in two minutes"),
        "food": ("The pantry is nearly bare", "The fridge is almost empty"),
        "fuel": ("The car's tank is nearly empty", "The plane's tanks are almost dry"),
        "milk": ("The cow has almost dried up", "The carton for the cereal is nearly empty"),
        "bread": ("The loaf is nearly finished", "The baker brought only half a loaf"),
        "snow": ("The ski slopes are almost bare", "It is hard to go sledding this winter"),
        "rain": ("The drought goes on", "Our climate is very dry"),
        "space": ("The flat is tiny and crowded", "The hard drive is nearly full"),
        "wine": ("The vineyard's barrels are nearly empty", "The last bottle of Merlot is half gone"),
        "ink": ("The fountain pen is running dry", "The printer cartridge is nearly empty"),
        "wood": ("The log pile is nearly gone", "The sawmill sent only a few planks"),
        "light": ("The room is very dim", "The lamp is fading"),
        "coffee": ("The espresso jar is nearly empty", "The barista is almost out of beans"),
        "honey": ("The bees made little this year", "The hives are nearly empty"),
        "evidence": ("The case against the suspect is weak", "The detectives found little proof"),
        "wool": ("The sheep were barely sheared", "The knitting basket is nearly empty"),
        "sugar": ("The cane harvest failed", "We can hardly sweeten the tea"),
        "oxygen": ("The diver's tank is nearly empty", "It is hard to breathe on this summit"),
    },
    " many": {
        "eggs": ("The hens have almost stopped laying", "We can hardly make an omelette"),
        "books": ("The library's shelves are nearly bare", "There is little to read in the house"),
        "customers": ("The shop is very quiet today", "Hardly anyone comes in to buy"),
        "students": ("The classrooms are nearly empty", "Hardly anyone enrolled at the college"),
        "apples": ("The orchard had a poor harvest", "We can hardly make any cider"),
        "friends": ("We are new in town and lonely", "Hardly anyone likes us"),
        "tickets": ("The concert is nearly sold out", "The box office is almost sold out"),
        "trees": ("The forest was mostly cut down", "The loggers cleared most of the hill"),
        "flowers": ("The garden has barely bloomed", "The florist's vases are nearly empty"),
        "chairs": ("Most guests will have to stand", "There is hardly anywhere to sit"),
        "patients": ("The hospital's wards are nearly empty", "The clinic is quiet today"),
        "cars": ("The garage is nearly empty", "The rental fleet is very small"),
        "players": ("The team is too small for a match", "Most of the squad is injured"),
        "soldiers": ("The army is very small", "The barracks are nearly empty"),
        "rooms": ("The hotel is very small", "The inn is almost fully booked"),
        "toys": ("The children have little to play with", "The playroom is nearly bare"),
        "passengers": ("The bus is nearly empty", "Hardly anyone boarded the ferry"),
        "votes": ("Our candidate is losing the election", "The ballot count is going badly"),
        "bullets": ("The gun is nearly empty", "The revolver is almost unloaded"),
        "coins": ("The piggy bank hardly rattles", "The change purse is nearly empty"),
    },
}

SETS = {
    "a-an": (JOBS, JOBS_OPENING + " {} is"),
    "much-many": (AMOUNTS, AMOUNTS_OPENING + " {}: we do not have"),
}


def rows(name: str) -> list[dict[str, str]]:
    goals, frame = SETS[name]
    return [
        {"prompt": frame.format(clue), "lead": lead, "goal": goal}
        for lead, some in goals.items()
        for goal, clues in some.items()
        for clue in clues
    ]
