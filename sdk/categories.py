"""Class names as data sets spell them, and COCO's category ids."""

from __future__ import annotations

import re
import unicodedata

_COCO_NAMES = (
    "person, bicycle, car, motorcycle, airplane, bus, train, truck, boat, traffic light, fire "
    "hydrant, stop sign, parking meter, bench, bird, cat, dog, horse, sheep, cow, elephant, bear,"
    " zebra, giraffe, backpack, umbrella, handbag, tie, suitcase, frisbee, skis, snowboard, "
    "sports ball, kite, baseball bat, baseball glove, skateboard, surfboard, tennis racket, "
    "bottle, wine glass, cup, fork, knife, spoon, bowl, banana, apple, sandwich, orange, "
    "broccoli, carrot, hot dog, pizza, donut, cake, chair, couch, potted plant, bed, dining "
    "table, toilet, tv, laptop, mouse, remote, keyboard, cell phone, microwave, oven, toaster, "
    "sink, refrigerator, book, clock, vase, scissors, teddy bear, hair drier, toothbrush"
).split(", ")
_UNUSED_COCO_IDS = (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)
COCO_IDS = tuple(number for number in range(1, 91) if number not in _UNUSED_COCO_IDS)
# Pascal VOC's and Darknet's words for COCO's classes.
_SPELLINGS = {
    "aeroplane": "airplane",
    "motorbike": "motorcycle",
    "sofa": "couch",
    "tvmonitor": "tv",
    "hairdryer": "hairdrier",
}


def plain_name(name: str) -> str:
    """Return what two spellings of a name share: no case, spaces, hyphens or underscores."""
    plain = re.sub(r"[\s_/'\u2019-]", "", unicodedata.normalize("NFKC", name).casefold())
    return _SPELLINGS.get(plain, plain)


_COCO_PLACES = {plain_name(name): place for place, name in enumerate(_COCO_NAMES)}


def is_coco_name(name: str) -> bool:
    return plain_name(name) in _COCO_PLACES


def coco_id(class_id: int, label: str) -> int | None:
    """Return COCO's id for a class that has both the name and the number of one of COCO's.

    Models count those classes from 0 or 1, either as 80 or with the gaps of COCO's own ids.
    """
    place = _COCO_PLACES.get(plain_name(label))
    if place is None or class_id not in (place, place + 1, COCO_IDS[place] - 1, COCO_IDS[place]):
        return None
    return COCO_IDS[place]
