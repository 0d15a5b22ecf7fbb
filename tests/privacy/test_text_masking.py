"""Every identifier here is invented."""

import re
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from privacy import PrivacyError
from privacy.text import attributes_of, mask
from privacy.text.names import NameTagger
from privacy.text.statements import stated


def finding(*names):
    """A tagger that finds these names, exactly as they are written here."""
    return lambda texts: [[one.span() for one in re.finditer("|".join(names), text)] for text in texts]


@pytest.mark.parametrize("case", [str, str.lower, str.upper])
@pytest.mark.parametrize(
    ("value", "kind"),
    [
        ("tom.aldous@corp.local", "EMAIL"),
        ("o'neil+rent@mail.example.co.uk", "EMAIL"),
        ("tom [at] example [dot] org", "EMAIL"),
        ("https://example.org/people/tom?id=4", "URL"),
        ("@tom_aldous", "USERNAME"),
        ("192.0.2.17", "IP"),
        ("+44 (0)141 496 0123", "PHONE"),
        ("(555) 010-4477 x12", "PHONE"),
        ("4111 1111 1111 1111", "CARD"),
        ("GB29 NWBK 6016 1331 9268 19", "ACCOUNT"),
        ("AC-20391847", "ACCOUNT"),
        ("078-05-1120", "NUMBER"),
        ("five five five oh one two three", "NUMBER"),
        ("Flat 2, 14 Larch Road, Leeds LS6 2AB", "ADDRESS"),
        ("742 Alder Ville Apt. 3\nWest Fork, OR 97403-1234", "ADDRESS"),
        ("PO Box 1182", "ADDRESS"),
        ("Lindenweg 12", "ADDRESS"),
        ("Erlenring 4, 61231 Bad Nauheim", "ADDRESS"),
        ("rue des Saules\n35400 Saint-Malo", "ADDRESS"),
        ("310 Birch Hollow, Oakton, ON K7L 3N6", "ADDRESS"),
        ("NWBK 6016 1331 9268 19", "ACCOUNT"),
        ("(02).5550.1234", "PHONE"),
        ("+44 141 496\n0123", "PHONE"),
        ("+1 555\u2212010\u200b4477", "PHONE"),
        ("4111\t1111\u20091111_1111", "CARD"),
        ("4111, 1111, 1111, 1111", "CARD"),
        ("20-45-77", "NUMBER"),
        ("14 Willow Close", "ADDRESS"),
        ("14 Larch\r\nRoad", "ADDRESS"),
        ("310 Birch Hollow Apt. 4", "ADDRESS"),
        ("linktr.ee/tom", "URL"),
        ("tom.aldous @ example.org", "EMAIL"),
    ],
)
def test_an_identifier_is_masked_whole_in_any_case(value, kind, case):
    assert mask([f"It was {case(value)}, I think."], None) == [f"It was [{kind} 1], I think."]


@pytest.mark.parametrize(
    "text",
    [
        "From 1998-2004 it cost $1,250,000, or 3.14159265 times as much, and 2000000 came.",
        "On 2024-03-15 at 10:30:15 we took a 20 minute drive to the 2nd place on the road.",
        "We won 3-1, and COVID-19 came.",
        "In 1998, 2004, 2011 and on 03-11-24 it was a 2 hour walk, or 1 easy way to fill a 500 GB drive.",
        "Born in 1985\n2. Moved in 1990–1994",
    ],
)
def test_dates_sums_and_plain_words_are_left(text):
    assert mask([text], None) == [text]


def test_a_rare_kind_of_street_needs_its_capital():
    texts = ["8820 Hartley Shoals is for sale.", "I took 2 Python courses and 3 different routes."]
    assert mask(texts, None) == ["[ADDRESS 1] is for sale.", texts[1]]


def test_a_person_keeps_one_placeholder_across_texts_cases_and_parts_of_the_name():
    texts = ["Ask Marta Oldfield, or Will Peña.", "MARTA OLDFIELD's rent; oldfield will pay. Tell Will and pena."]
    assert mask(texts, finding("Marta Old", "Will Peña")) == [
        "Ask [PERSON 1], or [PERSON 2].",
        "[PERSON 1]'s rent; [PERSON 1] will pay. Tell [PERSON 2] and [PERSON 2].",
    ]


def test_a_known_name_is_found_in_a_plural_and_a_tag():
    texts = ["Marta Oldfield came.", "The Oldfields, #MartaOldfield"]
    assert not re.search("marta|oldfield", mask(texts, finding("Marta Oldfield"))[1], re.I)


def test_an_addressee_is_masked_and_the_next_sentence_is_not():
    text = "Deliver to Emeka Obi, 8 rue de la Paix, 75002 Paris. Nobody came to 4 Elm Road. Never pay 5000."
    assert mask([text], None) == ["Deliver to [PERSON 1], [ADDRESS 1]. Nobody came to [ADDRESS 2]. Never pay 5000."]


def test_plain_words_do_not_become_people():
    texts = ["Regards, May Chen", "im seeing the Dr today, and will pay in May."]
    assert mask(texts, finding("Regards", "May Chen", "im")) == ["Regards, [PERSON 1]", texts[1]]


def test_people_who_share_a_name_are_kept_apart():
    texts = ["Ann Lund came. Ann left.", "Ann Roe came.", "Ann?"]
    assert mask(texts, finding("Ann")) == ["[PERSON 1] came. [PERSON 1] left.", "[PERSON 2] came.", "[PERSON 3]?"]


def test_a_second_pass_gives_no_placeholder_twice():
    assert mask(["[NUMBER 120] and 5550104477"], None) == ["[NUMBER 120] and [NUMBER 121]"]


@given(st.lists(st.integers(100, 999), min_size=3, max_size=5), st.sampled_from(" .-"), st.text("ab ,\n", max_size=20))
def test_no_digit_of_a_long_number_is_left(groups, between, around):
    number = between.join(map(str, groups))
    assert re.sub(r"\[[A-Z]+ 1\]", "", mask([f"{around} {number} {around}"], None)[0]) == f"{around}  {around}"


@pytest.mark.parametrize("unit", ["1 ", "1", "a", "a.", "1 a ", "A-", "a@", "as a ", "Mr "])
def test_no_rule_takes_quadratic_time(unit):
    def seconds(count):
        started = time.process_time()
        mask([unit * count], None)
        for attribute in attributes_of():
            stated(unit * count, attribute)
        return time.process_time() - started

    assert seconds(4000) < 40 * seconds(250) + 0.1


def test_the_tagger_finds_names_in_any_case_and_at_the_end_of_a_long_text():
    long = "The tenant paid the rent again today.\n" * 3000
    texts = [
        "Please ring MARTA OLDFIELD about the rent.",
        "i told ngozi van der berg about it",
        "SIGNED: TOBIAS WENDLE",
    ]
    try:
        masked = mask([*texts, f"{long}Then Priya Raman left."])
    except PrivacyError as error:
        pytest.skip(str(error))
    assert masked[:3] == ["Please ring [PERSON 1] about the rent.", "i told [PERSON 2] about it", "SIGNED: [PERSON 3]"]
    assert masked[3] == f"{long}Then [PERSON 4] left."


def test_a_tagger_that_cannot_be_loaded_names_the_remedy(tmp_path):
    with pytest.raises(PrivacyError, match="name_model=none"):
        mask(["Hello."], NameTagger(str(tmp_path)))
