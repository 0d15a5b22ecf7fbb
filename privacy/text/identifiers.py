"""Direct identifiers that have a recognisable form: addresses, contact details, and phone, card and account numbers."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from privacy.text.vocabulary import GRAMMAR


class Entity(NamedTuple):
    start: int
    end: int
    kind: str


def _any(words: str) -> str:
    return "(?:{})".format("|".join(words.split()))


_STREET = _any(
    """street st road rd avenue ave lane ln drive dr boulevard blvd court ct place pl square sq terrace crescent close
    way highway hwy parkway pkwy circle cir trail alley gardens? grove mews row walk parade plaza quay wharf embankment
    esplanade expressway freeway turnpike pike causeway crossing junction loop heights hills? ridge park green gate
    rise view vale commons? broadway bypass passage path promenade circuit estates? meadows?"""
)
# The rest of the US Postal Service's street suffixes (Publication 28). Most are everyday words, so they need a capital.
_RARE_STREET = _any(
    """annex arcade bayou beach bend bluff bottom branch bridge brook burg camp canyon cape center centre circle cliff
    club corner course court cove creek crest crossroad curve dale dam divide drive extension fall ferry field flat ford
    forest forge fork fort gateway glen green grove harbor haven hollow inlet island isle junction key knoll lake land
    landing light loaf lock lodge mall manor mill mission motorway mount mountain neck orchard oval overpass park pass
    pine place plain point port prairie radial ramp ranch rapid rest ridge river road route run shoal shore skyway
    spring spur square station stravenue stream street summit throughway trace track trafficway tunnel underpass union
    valley viaduct view village ville vista wall way well"""
)
_SURE_STREET = _any("street st road rd avenue ave lane ln boulevard blvd terrace crescent mews parkway pkwy")
_COMMON_STREET = _any("drive close court way place gardens grove square walk row hill")
_FOREIGN_STREET = _any(
    "rue avenue boulevard chemin all[ée]e impasse quai via viale piazza corso calle avenida paseo rua"
)
_STATE = _any(
    """al ak az ar ca co ct de dc fl ga hi id il in ia ks ky la me md ma mi mn ms mo mt ne nv nh nj nm ny nc nd oh ok
    or pa ri sc sd tn tx ut vt va wa wv wi wy as gu mp pr vi fm mh pw aa ae ap"""
)
_LINK = _any(
    """a an and or but to in at on for from with by is was are were i we you it my our your this that so if as than
    min mins minutes? hours? hrs? days? weeks? months? years? miles? km blocks? times people percent am pm"""
)
_SHORT = ["[a-z]", "st", "rd", "dr", "ln", "ct", "mt", "ft", "ave", "apt", "ste", "blvd"]
_POINT = r"(?:(?:{})\.)?".format("|".join(rf"(?<=\b{word})" for word in _SHORT))  # any other full stop ends an address
_WORD = rf"(?!{_LINK}\b)(?:[^\W\d_][\w'’-]{{0,30}}|\d{{1,3}}(?:st|nd|rd|th)){_POINT}"
_PROPER = r"(?!i\b)(?-i:[A-ZÀ-Þ][\w'’-]{0,30})"
_NUMBER = r"\d{1,6}[a-z]?(?:[-/]\d{1,5}[a-z]?)?"
_UNIT_WORD = _any("apt apartment flat suite ste unit studio floor room level bldg")
_UNIT = rf"(?:{_UNIT_WORD}\.? ?#?(?:\d{{1,5}}[a-z]?|[a-z]\d{{0,4}})|#\d{{1,5}})\b"
_NEXT = r"(?:[,/]? {1,3}|,? ?\n {0,8}|[,/])"
_UK_CODE = r"[a-z]{1,2}\d[a-z\d]? ?\d[abd-hjlnp-uw-z]{2}(?<!\d(?:st|nd|rd|th))"
_CANADA_CODE = r"[a-z]\d[a-z] ?\d[a-z]\d"
_POSTCODE = (
    rf"(?:{_STATE},? \d{{5}}(?:-\d{{4}})?|[a-z]{{1,2}}\d[a-z\d]? ?\d[a-z]{{2}}|(?:on,? )?{_CANADA_CODE}"
    r"|(?:nsw|vic|qld|sa|wa|tas|nt|act),? \d{4}|[a-z]\d[\dw] (?=[a-z]{0,3}\d)[a-z\d]{4})\b"
)
_TOWN = rf"(?:{_NEXT}{_WORD}){{0,6}}?{_NEXT}{_POSTCODE}"
_CODE_AND_TOWN = (  # as they are written on the Continent
    rf"{_NEXT}\d{{5}} (?:(?:sainte?|sankt|san|bad|le|la|les) )?{_WORD}"
    rf"(?: (?:am|an der|im|sur) {_WORD})?(?: {_PROPER}){{0,2}}"
)
_TAIL = (
    rf"{_POINT}(?:{_NEXT}{_UNIT})?(?:{_TOWN}|{_CODE_AND_TOWN}"
    rf"|(?:{_NEXT}{_WORD}){{0,4}}?{_NEXT}\d{{4,6}}\b(?: {_PROPER}){{0,3}}"
    rf"|(?:, {_PROPER}(?: {_PROPER}){{0,2}}){{1,2}})?"
)
_HEAD = rf"(?:{_UNIT}{_NEXT})?"
_PLAIN_WORD = _any(" ".join(sorted(GRAMMAR)) + " card visa amex acct iban call ring dial text used paid left sent")
_MEASURE = _any(r"[kmgt]b gig met(?:er|re)s? f[eo]+t inch(?:es)? wheel good other easy simple best last \d+\w\w")
_ADDRESSES = [
    rf"{_HEAD}{_NUMBER},? (?:the )?(?!way )(?:{_WORD} ){{1,3}}{_SURE_STREET}\b(?: [ns]?[ew]?\b(?<! ))?{_TAIL}",
    rf"{_HEAD}{_NUMBER} (?:(?!{_PLAIN_WORD} |{_MEASURE} ){_WORD} ){{1,2}}{_COMMON_STREET}\b{_TAIL}",
    rf"{_NUMBER}(?: {_WORD}){{1,3}},? {_UNIT}{_TAIL}",
    rf"{_HEAD}{_NUMBER},? (?:{_PROPER} ){{1,3}}(?=(?-i:[A-Z]))(?:{_STREET}|{_RARE_STREET}s?)\b{_TAIL}",
    rf"(?:(?<=\bat )|(?<=\bto )|(?<=: )){_HEAD}{_NUMBER},? (?:{_WORD} ){{1,3}}{_STREET}\b{_TAIL}",
    rf"{_HEAD}{_NUMBER}(?:{_NEXT}{_WORD}){{1,4}}(?:{_NEXT}{_UNIT})?{_TOWN}",
    rf"{_UNIT}{_TOWN}",
    rf"(?:p\.? ?o\.? box|(?:psc|unit) \d{{1,5}},? box) \d{{1,6}}{_TAIL}",
    rf"{_NUMBER},? {_FOREIGN_STREET} (?:{_WORD} ){{0,3}}?"
    rf"(?:{_WORD}(?=,? ?\n?\d{{4,5}}\b)|{_PROPER}(?: {_PROPER})?){_TAIL}",
    rf"{_NUMBER},? rue (?:(?:de|du|des|la) ){{0,2}}{_WORD}{_TAIL}",
    rf"(?:(?!via){_FOREIGN_STREET}|(?-i:Via|VIA)) (?:{_WORD} ){{0,3}}{_WORD},? {_NUMBER}\b{_TAIL}",
    rf"(?:{_PROPER}[ -])?[\w-]{{0,30}}(?:stra(?:ß|ss)e|str\.|gasse|platz|allee|weg|straat|laan|gatan) "
    rf"{_NUMBER}\b{_TAIL}",
    rf"[\w-]{{1,40}}(?:ring|damm|ufer|markt|hof|steig|gracht|plein) {_NUMBER}{_CODE_AND_TOWN}",
    rf"(?:{_NUMBER},? )?{_FOREIGN_STREET}(?: {_WORD}){{1,4}}{_CODE_AND_TOWN}",
    rf"(?:(?:uss|usns|usnv|uscgc) {_WORD}{_NEXT})?[adf]po a[aep] \d{{5}}\b",
    rf"(?:(?<=address is )|(?<=address: )|(?<=\blive at )|(?<=\blives at )){_HEAD}{_NUMBER}(?: {_WORD}){{1,3}}{_TAIL}",
    rf"(?:{_UK_CODE}|{_CANADA_CODE}|(?-i:(?=[A-Z]{{2}})){_STATE} \d{{5}}(?:-\d{{4}})?)\b",
]
_AT = r" ?(?:\[at\]|\(at\)) ?"
_DOT = r"(?:\.| ?(?:\[dot\]|\(dot\)) ?| dot )"
_FORMS = [
    *(("ADDRESS", rf"(?<![\w$£€]){pattern}") for pattern in _ADDRESSES),
    ("EMAIL", rf"(?<![\w.+%'’-])[\w.+%'’-]{{1,128}}(?:@|{_AT}| @ (?=[\w-]+\.\w))[\w-]+(?:{_DOT}[\w-]+)*"),
    (
        "EMAIL",
        r"(?<![\w.+-])[\w.+-]{1,64}(?: dot [\w-]{1,64}){0,3} at [\w-]{1,64}(?: dot [\w-]{1,64}){1,4}",
    ),
    (
        "URL",
        r"(?:\bhttps?://|\bwww\.|(?<![\w.-])[\w.-]{1,64}\.(?:com|org|net|me|io|ee|co|uk|de|fr|ca|au)/)[^\s<>\"]*[^\s<>\".,;:!?)\]']",
    ),
    ("USERNAME", r"(?<![\w@/])(?:@|/?u/)(?=\w*[^\W\d])\w(?:[\w.-]*\w)?"),
    ("IP", r"(?<![\w.])\d{1,3}(?:\.\d{1,3}){3}\b|(?<![\w:])(?:[\da-f]{0,4}:){3,7}[\da-f]{1,4}\b"),
    (
        "ACCOUNT",
        r"\b[a-z]{2}\d\d(?:[a-z\d]{11,30}|(?: [a-z\d]{4})(?: (?=[a-z]{0,3}\d)[a-z\d]{4}){2,6}(?: \d[a-z\d]{0,2})?)\b",
    ),
    ("ACCOUNT", r"(?<![\w-])(?=[a-z\d-]{0,40}[a-z])(?=(?:[a-z-]{0,12}\d){6})[a-z]{1,6}-?\d[a-z\d-]{0,60}[a-z\d]\b"),
    ("ACCOUNT", rf"\b(?!{_PLAIN_WORD} )[a-z]{{4}}(?: \d{{4}}){{3}} \d\d\b(?! ?\d)"),  # an IBAN's British part
    ("ACCOUNT", r"\b[a-z]{2} \d\d \d\d \d\d [a-d]\b|\b(?=[a-z\d]{0,40}[a-z]\d)(?=(?:[a-z]{0,12}\d){6})[a-z\d]{8,64}\b"),
]
_RULES = [(kind, re.compile(pattern, re.I)) for kind, pattern in _FORMS]
_DIGITS = re.compile(
    r"(?:\+ ?|\((?=\+?\d{1,5}\)))?\+?\d+"
    r"(?:(?: ?[-/] ?|[._ ]|  | ?\(|\)[ .-]?|(?<=\d{4}), (?=\d{4}\b)(?<!\b(?:19|20)\d\d, ))\d+)*"
    r"(?: ?(?:x|ext\.?) ?\d{1,6}\b)?",
    re.I,
)
_YEAR, _DAY = r"(?:19|20)\d\d", r"[0-3]?\d"
_NO_IDENTIFIER = re.compile(
    rf"(?:{_YEAR}[-/.]{_DAY}[-/.]{_DAY}|{_DAY}[-/.]{_DAY}[-/.]{_YEAR})(?: [0-2]?\d)?|{_YEAR}(?: ?[-–/] ?{_YEAR})+"
    r"|[1-9]\d?0* ?[-–] ?[1-9]\d?0*00|[1-9]\d?0{5,}|\d\.\d+|\d{1,3}\.\d\d ?[-–] ?\d{1,3}\.\d\d"
)
_CUES = [
    ("CARD", r"card|visa|mastercard|amex|cvv|cvc"),
    ("ACCOUNT", r"account|acct|a/c|iban|sort code|routing|policy|passport|licen[cs]e|ssn|social security|pin|id"),
    ("PHONE", r"(?:tele)?phone|tel|mobile|cell|fax|whatsapp|call|ring|text|dial|reach|extension|ext"),
]
_NEAR_CUES = [(kind, re.compile(rf"\b(?:{cue})\b[^\d\n]{{0,30}}$", re.I)) for kind, cue in _CUES]
_NUMBER_FOLLOWS = re.compile(
    r"\b(?:(?:number|no|account|acct|sort code|pin|cvv|cvc|id|extension|ext|zip|zip code|postcode|last (?:four|4)"
    r"(?: digits)?|security code|phone)(?: is| are| was)?"
    r"|(?:card|visa|mastercard|amex|account|number|one) end(?:s|ing)(?: in| with)?|card(?= [*x]{4}))[.: #*x]{1,24}$",
    re.I,
)
_SORT_CODE = re.compile(r"(?!\d\d-(?:0\d|1[0-2])-|(?:0\d|1[0-2])-[0-3]\d-)\d\d-\d\d-\d\d")  # which can't be a date
_SPACE = re.compile(r"[^\S\r\n]|[\u200b-\u200d\u2060\u00ad]")
_DASH = re.compile(r"[\u2010-\u2015\u2212]")
_WRAP = re.compile(r"(?<=[^\n])\n(?!\n|\d{1,2}[.)] )")  # not a blank line, or one before a list's item
_DIGIT_WORD = _any("zero oh one two three four five six seven eight nine double")
_SPELLED = re.compile(rf"\b{_DIGIT_WORD}(?:[ ,-]{{1,2}}{_DIGIT_WORD}\b){{6,}}", re.I)


def identifiers(text: str) -> Iterator[Entity]:
    """In any letter case. They may overlap. No check digit is tested, as a mistyped number still tells most of one."""
    places = [place for place, letter in enumerate(text) if letter != "\r"] if "\r\n" in text else range(len(text))
    plain = _DASH.sub("-", _SPACE.sub(" ", text.replace("\r", "" if "\r\n" in text else "\n")))
    for form in dict.fromkeys([plain, _WRAP.sub(" ", plain)]):
        yield from (Entity(places[start], places[end - 1] + 1, kind) for start, end, kind in _found(form))


def _found(text: str) -> Iterator[Entity]:
    for kind, rule in _RULES:
        for found in rule.finditer(text):
            yield Entity(found.start(), found.start() + len(found[0].rstrip(". ")), kind)
    yield from (Entity(*found.span(), "NUMBER") for found in _SPELLED.finditer(text))
    for found in _DIGITS.finditer(text):
        if number := _kind_of_number(found[0], text[max(0, found.start() - 50) : found.start()]):
            yield Entity(*found.span(), number)


def _kind_of_number(number: str, before: str) -> str | None:
    digits, is_announced = sum(map(str.isdecimal, number)), _NUMBER_FOLLOWS.search(before)
    if digits < (3 if is_announced else 7) and not _SORT_CODE.fullmatch(number):
        return None
    if not is_announced and digits < 13 and (_NO_IDENTIFIER.fullmatch(number) or before.endswith(("$", "£", "€"))):
        return None
    if number.startswith(("+", "(")):
        return "PHONE"
    cues = [(found.start(), kind) for kind, cue in _NEAR_CUES if (found := cue.search(before))]
    return max(cues)[1] if cues else "CARD" if 15 <= digits <= 16 else "NUMBER"
