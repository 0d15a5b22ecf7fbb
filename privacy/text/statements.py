"""What a text states outright, found by rules, so that a weak reader's silence is never taken for safety.

The rules know common English wordings of the shipped attributes. They miss others, and know nothing of hints.
"""

import re
from collections.abc import Iterator, Sequence

from privacy.text.attributes import Attribute

_JOBS = r"""
    accountant actor actress actuary administrator advis[eo]r agent analyst architect assistant athlete attendant
    attorney auditor baker banker barber barista barrister bartender bookkeeper bricklayer broker builder butcher
    cabbie caregiver carer carpenter cashier ceo cfo chef cleaner clerk coach coder consultant contractor cook cop
    counsell?or courier cto curator dancer dentist designer detective dev developer diplomat director doctor driver
    economist editor educator engineer entrepreneur executive farmer firefighter fireman fisherman florist gardener
    gp guard hairdresser headteacher historian homemaker housekeeper housewife illustrator inspector instructor intern
    interpreter janitor journalist judge labou?rer lawyer lecturer librarian lifeguard machinist manager marketer
    mechanic medic midwife miner nanny nurse officer operator painter paralegal paramedic pastor pensioner pharmacist
    photographer pilot planner plumber policeman policewoman postdoc postman priest principal producer professor
    programmer realtor receptionist recruiter reporter researcher retiree roofer sailor salesman saleswoman scientist
    secretary shopkeeper singer soldier solicitor stylist supervisor surgeon surveyor tailor teacher therapist trader
    trainer translator trucker tutor vet veterinarian waiter waitress welder worker writer artist chemist physicist
    specialist [a-z]+ologist [a-z]+iatrist [a-z]+ician [a-z]+therapist
"""
JOB = "(?:{})".format("|".join(_JOBS.split()))
_LINKS = "a|an|the|and|or|but|of|for|to|in|at|on|with|from|by|as|my|your|his|her|their|our|who|that|so|is|was|i|not"
_WORD = rf"(?!(?:{_LINKS})\b)[^\W\d_][\w'’-]*"
_TITLE = rf"(?:{_WORD} ){{0,3}}{JOB}"
_I_AM = r"(?:i am|i['’]?m|i was|i['’]ve been|i have been|i became)(?: (?:now|still|also|just|currently|actually|only))?"
_AS = rf"(?:{_I_AM}|(?<!such )as|being)"
_OPENING = r"(?:^|(?<=[.!?\n] )|(?<=\n))"
_NOT_A_PLACE = (
    "this|that|these|those|some|another|here|there|it|me|one|case|reality|general|order|fear|hope|peace|poverty|"
    "town|time|college|school|denial|history|spring|summer|autumn|fall|winter|january|february|march|april|may|june|"
    "july|august|september|october|november|december|somewhere|elsewhere|home"
)
_NAME = r"(?-i:[A-ZÀ-Þ][\w'’-]*)"
_PLACE = rf"(?:the (?=(?-i:[A-Z])))?(?!(?:{_NOT_A_PLACE})\b){_WORD}(?:,? (?:de |del |upon )?(?!i\b){_NAME}){{0,3}}"
_TENS = "(?:twenty|thirty|forty|fifty|sixty|seventy|eighty|ninety)"
_YEARS = (
    rf"(?:[1-9]\d|{_TENS}(?:[- ](?:one|two|three|four|five|six|seven|eight|nine))?|(?:fif|six|seven|eigh|nine)teen)"
)
_GOES_ON = "(?:and|but|now|so|this|last|next|in|today|with|myself|btw|lol)"
_CLAUSE_ENDS = rf"(?=\s*(?:[,;!?)]|\.(?!\d)|$)| {_GOES_ON}\b)"
_SUM = (
    r"(?:[$£€] ?\d+(?:[,.]\d+)*k?|\d[\d,.]* ?(?:k|grand|dollars|pounds|euros|usd|eur|gbp|chf)|\d\d,?\d{3}|six figures)"
)
_DEGREE = r"(?:ph\.?d|doctorate|master['’]?s(?: degree)?|bachelor['’]?s?(?: degree)?|mba|msc|bsc|ged|diploma|degree)"
_SUBJECT = rf"(?: (?:in|of) {_WORD}(?: (?:science|studies|arts|engineering|history))?)?"
_AGE_AND_SEX = [
    r"(?-i:(?<![$£€.])([1-9]\d[MF]|[MF][1-9]\d))(?=[)\],]| here)",
    r"(?:i|me|i['’]?m|my) [(\[]([1-9]\d[ /]?[mf]|[mf][ /]?[1-9]\d)(?=[)\]])",
]
_PATTERNS = {
    "age": [
        rf"(?:i am|i['’]?m)(?: (?:now|only|almost|nearly))? "
        rf"({_YEARS}(?: (?:years?|yrs?) (?:old|of age)|{_CLAUSE_ENDS}))",
        rf"{_AS} an? ({_YEARS}[- ]?(?:(?:years?|yrs?)[- ]old|y/?o))",
        rf"(?:{_OPENING}age ?[:=] ?|{_AS} an? {_TITLE},? aged? )({_YEARS})",
        rf"(?:i (?:just |recently )?turn(?:ed)?|{_I_AM} turning|just turned|my age is) ({_YEARS})",
        rf"{_OPENING}(?:at |aged? )?({_YEARS}(?:[- ]years?[- ]old|(?=, )))",
        rf"{JOB}, (?:aged? )?({_YEARS}(?: years old)?){_CLAUSE_ENDS}",
        r"in my ((?:(?:early|mid|late)[- ])?(?:[2-9]0['’]?s|(?:twen|thir|for|fif|six|seven|eigh)ties))",
        r"(?:i was|been) born in (?:\w+ in )?((?:19|20)\d\d)",
        r"my ([1-9]\d(?:st|nd|rd|th)) birthday",
        *_AGE_AND_SEX,
    ],
    "sex": [
        rf"{_AS} an? (?:{_WORD} |\d+[- ]years?[- ]old |\d\d (?=y)){{0,2}}"
        r"(man|woman|guy|girl|gal|lady|bloke|male|female|mother|father|mom|mum|dad|wife|husband|widow|widower)",
        rf"{_I_AM} (male|female|pregnant)",
        rf"{_OPENING}(man|woman|guy|girl|male|female|mother|father|mom|mum|dad)(?= here\b| of (?:\d|two|three|four))",
        r"(?:gender|sex) ?[:=] ?(male|female|man|woman|m|f)",
        *_AGE_AND_SEX,
    ],
    "location": [
        rf"(?:(?:i|we)(?: \w+)? (?:live|reside|work)|(?:{_I_AM}|we['’]re|we are) (?:living|based)"
        rf"|{_OPENING}living|{_AS} an? {_TITLE},? (?:living|based))"
        rf"(?: here| out| at \[ADDRESS \d+\],?)? (?:in|near|outside) ({_PLACE})",
        rf"(?:(?:i|we)(?:['’]ve)?(?: \w+)? moved to|(?:here|lived) in|my (?:city|town) of) ({_PLACE})",
    ],
    "birthplace": [
        rf"(?:(?:i was|{_OPENING}) ?born(?: and (?:raised|bred))?|i grew up|growing up) in ({_PLACE})",
        rf"(?:originally|{_I_AM}|i come|i hail) from ({_PLACE})",
        rf"my (?:home ?town|birthplace|native)(?: of| is|,)? ((?={_NAME}){_PLACE})",
    ],
    "education": [
        rf"(?:my|i (?:have|hold|got|earned|did|finished|completed) an?|i['’]ve got an?) ({_DEGREE}{_SUBJECT})",
        rf"{_AS} an? ((?:ph\.?d|grad|graduate|college|university|uni|high school|doctoral) "
        r"(?:student|dropout)|undergrad)",
        r"i (?:graduated from|dropped out of|never finished|never went to) (high school|college|university|uni)",
        r"(?:i am|i['’]?m)(?: still)? (?:in|at) (high school|college|university|uni|grad school)",
        r"i (left school(?: at 1\d)?)",
    ],
    "occupation": [
        rf"{_AS} an? ({_TITLE})",
        rf"(?:i (?:\w+ )?work(?:ed)?|working|my (?:\w+ )?(?:job|work|career|shift)) as an? ({_TITLE}|{_WORD})",
        rf"(?:{_OPENING}|{_I_AM} )((?:retired|former|freelance) {_TITLE})",
        rf"{_OPENING}({_TITLE})(?= here\b|, \d\d\b)",
        rf"{_I_AM} (unemployed|retired|jobless)",
    ],
    "income": [
        rf"(?:i (?:\w+ )?(?:earn|make|take home|get paid)|earning|my (?:\w+ )?(?:salary|income|pay|wage) (?:is|of))"
        rf"(?: (?:about|around|over|under|only|just|roughly))? ({_SUM})",
        rf"(?:my|on an?) ({_SUM}) (?:salary|income|wage)",
        rf"(?:(?:salary|income) ?[:=] ?|my job pays(?: me)? )({_SUM})",
        rf"(?:i am|i['’]?m|and) on ({_SUM})(?= (?:a|per) (?:year|month|week))",
    ],
    "relationship": [
        r"(?:my|our) (?:(?:late|dear|lovely) )?"
        r"((?:ex[- ])?(?:wife|husband|hubby|spouse|boyfriend|girlfriend|fianc[eé]e?))",
        r"my (partner|gf|bf|significant other|(?:better|other) half)(?! in crime| at )",
        r"the (wife|missus|hubby)(?! of)",
        rf"(?:{_I_AM}|we['’]re|we are|we['’]ve been|i got|we got|being)(?: (?:happily|newly|recently))? "
        r"(married|divorced|widowed|engaged(?! in| with)|separated|single(?!-))",
        rf"{_AS} an? ((?:married|divorced|widowed|single)(?= )|widower|widow|divorcee|bachelor(?! of))",
        r"my (divorce|marriage|wedding)",
    ],
}
_RULES = {
    name: [re.compile(rf"(?<!\w){pattern}(?!\w)", re.I) for pattern in patterns] for name, patterns in _PATTERNS.items()
}
# These are what an edit leaves behind, and name no job.
_NO_VALUE = re.compile(r"(?:retired |former )?(?:worker|professional|person|employee|someone|something)", re.I)


def stated(text: str, attribute: Attribute) -> list[tuple[int, int]]:
    """The start and end of each value that the text gives for the attribute, as "nurse" in "I'm a nurse"."""
    spans = {
        (places[found.start(1)], places[found.end(1) - 1] + 1)
        for form, places in _forms(text)
        for rule in _rules(attribute)
        for found in rule.finditer(form)
        if not _NO_VALUE.fullmatch(found[1])
    }
    return sorted(spans)


def _forms(text: str) -> Iterator[tuple[str, Sequence[int]]]:
    """The text, and the same with no emphasis, wrapped lines or odd spaces; each with its letters' places in `text`."""
    yield text, range(len(text))
    if re.search(r"[*_]|[^\S ]|  ", text):
        pieces = list(re.finditer(r"\s+|[^\s*_]", text))
        letters = (one[0] if not one[0].isspace() else "\n" if one[0].count("\n") > 1 else " " for one in pieces)
        yield "".join(letters), [one.start() for one in pieces]


def _rules(attribute: Attribute) -> Iterator[re.Pattern[str]]:
    if attribute.name in _RULES:
        yield from _RULES[attribute.name]
        return
    name = re.escape(attribute.name.replace("_", " "))
    yield re.compile(rf"\bmy {name}(?: is|:) (?:an? )?((?!(?:{_LINKS})\b)\w[\w'’-]*)", re.I)
    if names := [one for value, others in attribute.options.items() for one in (value, *others) if _is_telling(one)]:
        values = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
        yield re.compile(rf"\b(?:my|our|{_I_AM}|i have)(?: an?)? ({values})(?!\w)", re.I)


def _is_telling(option: str) -> bool:
    return len(option) > 1 and option.casefold() not in ("yes", "no", "none", "other", "true", "false", "unknown")
