"""The words that an edit leaves alone, and the only words that it may write."""

import re


def word_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


# Hiding one of these hides nothing, and dropping a negation would make the text say what its author didn't.
GRAMMAR = word_set(
    """
    a an the i i'm i've i'd i'll me my we we're we've our us you your you're it it's its is are was were be been being
    am of to in on at for with and or but as so that that's this these those there here have has had do does did from
    by about if then than just they them their who what when where which while how why can could will would should
    may might must up out into over after before since also too very really all some any more most much many
    not no never nor neither none nobody nothing cannot without dont didnt doesnt cant wont isnt
    oh ah hey yeah yep haha hahaha lol like know well now still even ever always though kinda gotta get got one
    """
)
DETERMINERS = word_set("a an the some that this my our your their his her")
# No name, number, negation, job title or word of one sex is among them, so no edit can state such a thing.
GENERAL = word_set(
    """
    a an the some that there here somewhere something someone elsewhere
    certain local other various usual particular regular nearby everyday different general
    place places city cities town area areas country countries region regions neighborhood district street streets
    river lake sea coast beach mountain mountains hill hills island park forest nature outdoors landmark landmarks
    building buildings square market markets bridge tower station venue venues site sites spot spots home room space
    shop shops store stores restaurant workplace institution organization company business facility center
    person people partner companion relative relatives family child children parent parents sibling friend friends
    colleague colleagues group groups team teams community others worker workers professional
    job jobs work working career field role industry profession task tasks project projects duty duties skill skills
    day days time times period while years age past season morning evening hours
    study studies studying subject subjects topic topics course courses training education qualification learning
    program programs knowledge ideas research experience experiences background
    food foods dish dishes meal meals snack snacks drink drinks treat treats ingredient ingredients
    clothes clothing outfit shoes accessory accessories look style product products item items thing things stuff
    tool tools equipment device devices gear material materials technology system systems
    vehicle transport ride trip trips travel route
    game games sport sports exercise activity activities hobby hobbies routine habit habits
    music song songs band show shows movie movies book books art artwork media content document documents plans
    event events festival festivals celebration holiday occasion ceremony gathering tradition traditions culture
    language word words name brand weather animal animals pet pets plant plants
    money amount sum cost costs price budget income currency
    life situation relationship change changes issue issues problem problems condition health detail details
    do doing done make making made use using used go going went handle handling spend spending settled grown
    """
)
# These need no model. Where there are two, the adversary's confidence chooses.
NEUTRAL = {
    word: tuple(general.split(", "))
    for general, own in {
        "partner, companion": "husband wife hubby wifey boyfriend girlfriend "
        "fiancé fiancée fiance fiancee spouse missus",
        "companion": "partner gf bf",
        "former partner": "ex-wife ex-husband ex-boyfriend ex-girlfriend",
        "child": "son daughter",
        "children": "sons daughters",
        "person": "man woman guy gal girl boy lady lad lass dude bloke widow widower",
        "people": "men women guys gals girls boys ladies lads",
        "parent": "mother father mom mum dad",
        "sibling": "brother sister",
        "their": "his",
        "them": "him",
    }.items()
    for word in own.split()
}
# A small reader guesses at these attributes from any text, and the words that it then leans on are mostly noise.
# So its guess counts only if it rests on a word of the subject.
CUES = {
    name: re.compile(rf"\b(?:{'|'.join(words.split())})\b", re.I)
    for name, words in {
        "age": r"retire\w* pension\w* grand(?:kid|child|son|daughter)\w* teen\w* freshman sophomore homework prom "
        r"millennials? boomers? menopause [6-9]0['’]?s (?:six|seven|eigh|nine)ties 19\d\d aged? birthday "
        r"\d\d-years?-old \d\d(?:yo|[mf])",
        "education": r"uni university college degrees? ph\.?d doctora\w+ thesis dissertation lectures? semesters? "
        r"campus exams? textbooks? assignments? finals midterms? grad graduat\w+ undergrad\w* postdoc "
        r"studies diploma ged dropout bachelor\w* masters dorm",
        "income": r"salary paycheck wages? budget broke afford shoestring luxury yacht mortgage bonus penthouse "
        r"portfolio investments? welfare income earn(?:s|ing)? \d\d+k",
        "sex": r"make-?up mascara lipstick eyeliner manicure bras? heels skirts? dress(?:es)? purse handbag tampons? "
        r"pregnan\w+ maternity paternity gyn\w+ mammogram menopause bridesmaids? groomsm[ae]n sorority fraternity "
        r"beards? m(?:o?u)stache stubble aftershave shav(?:e|ing) barbers? bald\w* prostate tux\w* wife husband hubby "
        r"girlfriend boyfriend guys? gals? girls? lads? lady ladies woman women men male female gender",
        "relationship": r"wife husband hubby spouse missus partner girlfriend boyfriend gf bf fianc\w+ married "
        r"marriage wedding honeymoon anniversary in-laws? divorc\w+ ex alimony custody widow\w* single solo alone "
        r"dating tinder",
    }.items()
}
