"""Finding things and taking them out, on sentences whose right result is written down here."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmdecode.verification import find_things, sentences
from mmdecode.verification.closing import closing_sentence, is_named, lost_phrases
from mmdecode.verification.prose import finished_part
from mmdecode.verification.review import Review


def reviewed(text, denied=(), *, mark=False, repeats=False, cut_off=False):
    review = Review(0, mark, repeats)
    for sentence in sentences.split(text):
        spans = find_things(sentence)
        review.add(sentence, {(a, b): -1.0 if sentence[a:b].lower() in denied else 1.0 for a, b in spans})
    review.finish(cut_off)
    return review


@pytest.mark.parametrize(
    ("sentence", "things"),
    [
        ("A theremin stands beside a xylophone and two didgeridoos.", "theremin, xylophone, didgeridoos"),
        ("The image features a kitchen sink, a teddy bear, and an orange.", "kitchen sink, teddy bear, orange"),
        ("An orange and white cat sits on the left side of the coffee table.", "cat, coffee table"),
        ("The metal fence design conveys a sense of tranquility.", "fence"),
        ("There is a street light and a painting of a ship.", "street light, painting, ship"),
        ("A cat and a dog lie on a sofa.", "cat, dog, sofa"),
        ("A lamp rests on the desk.", "lamp, desk"),
        ("The room has no chairs, tables, or lamps, but there is a rug.", "room, rug"),
        ("The man isn't wearing a hat.", "man"),
        ('The sign reads "No dogs or bicycles".', "sign"),
        ("The girl is facing the camera, and holds a camera.", "girl, camera"),
        ("2. **Toilet**: It is white.", "Toilet"),
        ("Das Bild zeigt eine Katze, die auf einem Sofa liegt.", ""),
        ("\u4e00\u53ea\u732b\u3002", ""),
        ('{"object": "dog"}', ""),
        ("A large red plate holds a hot dog, near a remote control.", "plate, hot dog, remote control"),
        ('The TV is 55" wide, and the lamp is 9" tall.', "TV, lamp"),
        ("- **Bear**: It is brown.", "Bear"),
        ("Both bears appear to be happy.", "bears"),
        ("There is a laptop, a remote, and a mouse.", "laptop, remote, mouse"),
        ("A man without a shirt riding a horse.", "man, horse"),
        ("A cat not far from a dog, and not lying on a bed.", "cat, dog"),
        ("A bathroom with no window and a sink.", "bathroom, sink"),
    ],
)
def test_things(sentence, things):
    assert ", ".join(sentence[start:end] for start, end in find_things(sentence)) == things


@pytest.mark.parametrize(
    ("text", "denied", "left"),
    [
        ("There is a cup, a fork, and a bowl.", "fork", "There is a cup and a bowl."),
        ("There is a cup, a fork, a pan, and a bowl.", "cup", "There is a fork, a pan, and a bowl."),
        ("There is a cup, a fork, and a bowl, which is red.", "bowl", "There is a cup and a fork."),
        ("It holds a cup or a mug on a tray.", "cup", "It holds a mug on a tray."),
        ("He has a fork and knife.", "fork", ""),
        ("A cat sits between a cup and a bowl.", "bowl", ""),
        ("A fork and a knife are on the tray.", "knife", ""),
        ("The boat is on a dirt or gravel road.", "gravel road", ""),
        ("There is a cat sitting on a couch.", "couch", "There is a cat."),
        ("The cat is on a couch.", "couch", ""),
        ("The wall is smooth and white, with a clock.", "clock", "The wall is smooth and white."),
        ("A dog lies there, with its head on a pillow.", "pillow", ""),
        ("A dog is on a bed, with its head on a pillow.", "pillow", "A dog is on a bed."),
        ("It is a desk, suggesting that the lamp near the sofa is on.", "sofa", "It is a desk."),
        ("It has a cup on a tray, a bowl, and a fork in a jar.", "fork", "It has a cup on a tray and a bowl."),
        ("The lamp is on, and the desk is tidy.", "lamp", "The desk is tidy."),
        ("The lamp is on, and it is bright. Its cord is long. A cat naps.", "lamp", "A cat naps."),
        ("On the table, there is a cup.", "table", "There is a cup."),
        ("The cat, lying on a rug, is black.", "rug", "The cat is black."),
        ("The man is wearing a hat and is holding a cup.", "hat", "The man is holding a cup."),
        ("A man riding a horse on a beach.", "beach", "A man riding a horse."),
        ('There is a bus with a logo that reads "Go."', "logo", "There is a bus."),
        ("There is a **red cup** on a **table**.", "table", "There is a **red cup**."),
        ("A cat naps.\n\nA dog barks. A bird sings.", "dog", "A cat naps.\n\nA bird sings."),
        (
            "Items:\n1. **Cup**: It is red.\n2. **Fork**: It is long.\n   - Clean.\n3. **Bowl**: It is deep.",
            "fork",
            "Items:\n1. **Cup**: It is red.\n2. **Bowl**: It is deep.",
        ),
        ("### Left\n- A fork\n\n### Right\n- A cup\n- A fork", "fork", "### Right\n- A cup"),
        ("A cat naps. It has these:\n- A fork", "fork", "A cat naps."),
        ("1. **Top**: A fork is here. A cup is here.", "fork", "1. **Top**: A cup is here."),
        ("**The Dog:**\n\n* **Pose:** Lying down.\n\nA cat naps.", "dog", "A cat naps."),
        ("A girl stands. She holds a knife. It is long. She smiles.", "knife", "A girl stands. She smiles."),
        ("A girl holds a knife. She smiles. This image is dark.", "knife", "This image is dark."),
        ("One cat is on a bed. The other cat is black.", "bed", ""),
        ("There are two men, with one man on a bench.", "bench", "There are two men."),
        ("A boat shaped cake on a plate.", "cake", ""),
        ("It has tools (a saw, a drill, and a hammer).", "hammer", "It has tools (a saw and a drill)."),
        ("There is a **cat on a couch**.", "couch", "There is a cat."),
        ("The crowd is large, with a mix of men and women.", "women", "The crowd is large."),
        ("They stand in a line, with the man near a door.", "door", "They stand in a line."),
        ("There is a cup and two forks.", "cup", ""),
        ("There is a poster of a lion and a zebra.", "poster", ""),
        ("a cat sits on a mat. a dog lies nearby. a bird sings.", "dog", "a cat sits on a mat. a bird sings."),
        ('The TV is 55" wide. There is a zebra. A cat naps.', "zebra", 'The TV is 55" wide. A cat naps.'),
        ("```x``` is code.\nA dog naps.", "dog", "```x``` is code."),
        ("| A | B |\n| a cup | a fork |\n| a pan | a lid |", "fork", "| A | B |\n| a pan | a lid |"),
    ],
)
def test_withholding(text, denied, left):
    review = reviewed(text, {denied})
    assert review.text.strip() == left
    assert {claim.thing.lower() for claim in review.claims if claim.withheld} == {denied}
    assert reviewed(text).text == text


def test_repeats_go_unless_they_may_be_about_something_else():
    said = "The stove is white, with a flat top and four burners."
    assert reviewed(f"{said} A cat naps. {said}").text == f"{said} A cat naps."
    assert reviewed(f"{said} The stove is also white.").text == said
    assert reviewed(f"{said} The stove is old, with a flat top and four burners.").text.endswith("is old.")
    for kept in (
        "A man is here. He is smiling. A boy is here. He is smiling.",
        "The bus is red, with a white roof and black tires. The van is blue, with a white roof and black tires.",
        "It is unclear whether the door is open. The door is open.",
        "| A | B | C |\n|---|---|---|\n\n---\n| A | B | C |\n|---|---|---|\n\n---",
        "Left:\n- The cup is red.\nRight:\n- The cup is red.",
        "```\nx = cup(a, b)\nx = cup(a, b)\n```",
    ):
        assert reviewed(kept).text == kept
    assert reviewed(f"{said} {said}", repeats=True).text == f"{said} {said}"


@pytest.mark.parametrize(
    ("text", "whole"),
    [
        (" It has a cup, a bowl, and", " It has a cup and a bowl."),
        (" It has a cup, a bowl, a", " It has a cup and a bowl."),
        (" The sky is blue, and the tall", " The sky is blue."),
        (" There is a bed with a small, colorful bl", " There is a bed."),
        (" The background is a soft, out-", ""),
        (" The man who has a dog, a", ""),
        ("\n2.", ""),
        (' There is a sign that reads "No cars, bikes, or', " There is a sign."),
        (" It is red.", " It is red."),
    ],
)
def test_a_sentence_that_was_cut_off(text, whole):
    assert finished_part(text) == whole


def test_a_heading_that_was_cut_off_from_its_text_goes():
    assert reviewed("A cat naps.\n\n### Details:", cut_off=True).text == "A cat naps."
    assert reviewed("1. **Cup**\n2. **Fork**").text == "1. **Cup**\n2. **Fork**"


def test_sentence_ends():
    parts = ["Dr. Li is 1.8 m tall, e.g. like this.", ' It says "Stop. Look."', " Go!", "\n1. A cup", "\n\nEnd. "]
    assert list(sentences.split("".join(parts))) == parts
    assert [sentences.sentence_end(text) for text in ("It is 3.", "It is 3. ", "It is 3. A")] == [None, None, 8]


def test_the_closing_sentence_restores_what_went_with_a_clause():
    review = reviewed("An owl, two mice and the grass are on a table. A cat naps.", {"table"})
    phrases = {name: (article, score) for article, name, score in lost_phrases(review.claims)}
    review.add_closing(*closing_sentence(phrases, is_first=False))
    assert review.text.strip() == "A cat naps. The image also shows an owl, mice and the grass."
    assert [review.text.strip()[slice(*claim.span)] for claim in review.claims[-3:]] == ["owl", "mice", "grass"]
    assert not list(lost_phrases(reviewed("A lamp is in a dining area.", {"lamp"}).claims))
    assert is_named("wine glass", "Two glasses") and is_named("horses", "a horse") and not is_named("car", "a carpet")


PIECES = ["The cat", "a dog", "two cups", " is", " has", " on", " with", " and", ",", ".", " which", "\n", " ", "**"]
PIECES += ["- ", "1. ", ":", '"', "It", " no", "(", ")", "```", "### ", "\u00e9\u00df", "\u732b", " a fork", " red"]


@settings(max_examples=600)
@given(st.lists(st.sampled_from(PIECES), max_size=30).map("".join), st.booleans(), st.booleans())
def test_any_text(text, mark, cut_off):
    *before, last = [*sentences.split(text)] or [""]
    text = "".join(before) + finished_part(last) if cut_off else text
    review = reviewed(text, {"dog", "fork"}, mark=mark, cut_off=cut_off)
    shown = review.text.strip()
    for claim in review.claims:
        is_there = claim.fate in ("confirmed", "doubtful")
        assert 0 <= claim.start <= claim.end <= len(shown)
        assert shown[claim.start : claim.end].lower() == (claim.thing.lower() if is_there else "")
        assert claim.fate != "doubtful" or mark or "```" in text
    assert not mark or review.text == text
