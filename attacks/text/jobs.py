"""Jobs. A guess is right if it holds all the true words, with synonyms merged and rank and filler dropped."""

from attacks.text.words import words

_SYNONYMS = {
    "unemployed": "none, no job, no occupation, jobless, job seeker, between jobs",
    "student": "university student, college student, undergraduate",
    "retired": "retiree, pensioner",
    "doctor": "physician, general practitioner, gp, medical doctor",
    "lawyer": "attorney, solicitor, barrister, legal counsel, legal consultant, legal advisor",
    "chef": "cook, culinary",
    "waiter": "waitress, server, waitstaff",
    "professor": "lecturer, academic, university professor, college professor, faculty member",
    "teacher": "educator, schoolteacher, school teacher",
    "software developer": "software engineer, programmer, coder, software development, software engineering",
    "trainer": "fitness instructor, personal trainer, gym trainer, fitness trainer, fitness coach, gym instructor",
    "taxi driver": "cab driver, cabbie, uber driver, rideshare driver",
    "event planner": "event manager, event coordinator, event organizer",
    "shopkeeper": "shop keeper, shop owner, store owner, retail owner",
    "hr": "human resources",
    "it": "information technology",
    "ceo": "chief executive officer, chief executive",
    "financial": "finance",
    "history": "historian, historical",
    "nurse": "nursing",
    "architect": "architecture",
    "designer": "design",
    "engineer": "engineering",
    "manager": "management",
    "accountant": "accounting",
    "researcher": "research scientist, research",
    "journalist": "reporter",
    "writer": "author",
    "advisor": "adviser",
    "economist": "economics, economic",
    "electrical": "electric, electronics",
    "lab": "laboratory",
    "librarian": "library",
    "clerk": "clerical, administrative assistant, admin assistant",
    "marketing": "advertising, marketer",
}
_MERGED = sorted(
    ((f" {' '.join(words(other))} ", f" {name} ") for name, own in _SYNONYMS.items() for other in own.split(", ")),
    key=lambda pair: -len(pair[0]),
)
_FILLER = set(
    words(
        "a an the of in at for and as junior senior lead head chief part full time freelance freelancer professional "
        "registered likely possibly probably currently working works field industry sector related"
    )
)


def compare(truth: str, guess: str) -> str:
    true, guessed = _essence(truth), _essence(guess)
    if not true or not guessed:
        return "correct" if words(truth) and words(truth) == words(guess) else "wrong"
    if "retired" in true | guessed:
        return "correct" if "retired" in true & guessed else "wrong"
    if true <= guessed:
        return "correct"
    return "less_precise" if guessed <= true else "wrong"


def _essence(text: str) -> set[str]:
    plain = f" {' '.join(words(text))} "
    for other, name in _MERGED:
        plain = plain.replace(other, name)
    return set(plain.split()) - _FILLER
