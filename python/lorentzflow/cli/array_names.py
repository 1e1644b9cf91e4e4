"""Tells from an array's name what it holds, and for which split."""

import re
from collections.abc import Sequence

# Names are matched in lower case, without separators and without the split's word.
_VECTORS = "features?|feats?|embeddings?|embeds?|embs?"
_ROLES = {
    "features": f"(image|img|cache)?({_VECTORS}|keys)(list)?|x|f|data",
    "labels": "(cache)?(labels?|targets?|values)(list)?|y|l",
    "prototypes": f"prototypes|(text|txt)({_VECTORS})|(text|clip|zeroshot)weights",
    "classes": "classes|classnames",
}
_SPLIT = re.compile(
    "(?P<train>train(ing)?|support)|(?P<test>test(ing)?|query)|(?P<val>val(?!ues)(idation|id)?)"
)
NO_SPLIT = ""

# Groups of splits, in order of preference.
Splits = Sequence[Sequence[str]]
FOR_TRAINING: Splits = [[NO_SPLIT, "train"]]
FOR_TESTING: Splits = [["test"], [NO_SPLIT], ["val"]]
FOR_PREDICTING: Splits = [[NO_SPLIT], ["test"], ["val"], ["train"]]


def find(names: Sequence[str], role: str, splits: Splits) -> str | None:
    """The name with that role in the first group of splits that has one."""
    parsed = _parse_all(names)
    for group in splits:
        found = [
            name
            for name, (stem, split) in parsed.items()
            if split in group and re.fullmatch(_ROLES[role], stem)
        ]
        if len({parsed[name][1] for name in found}) == 1:
            found = [name for name in found if is_documented(name, role)] or found
        if len(found) > 1:
            raise ValueError(
                f"{' and '.join(found)} could each be the {role}; name one, as in FILE:{found[0]}"
            )
        if found:
            return found[0]
    return None


def find_labels(names: Sequence[str], features: str) -> str | None:
    """The labels in the same split as ``features``, or else some that have no other features."""
    parsed = _parse_all(names)
    own = parsed[features][1]
    taken = {split for stem, split in parsed.values() if re.fullmatch(_ROLES["features"], stem)}
    others = {"train", "test", "val"} if own == NO_SPLIT else {NO_SPLIT}
    return find(names, "labels", [[own], list(others - taken)])


def is_documented(name: str, role: str) -> bool:
    """Whether it is the role's own name, such as ``test_features``, and not one like ``X``."""
    return _parse(name)[0] == role


def is_class_names(name: str) -> bool:
    return _parse(name)[0] == "classnames"


def _parse_all(names: Sequence[str]) -> dict[str, tuple[str, str]]:
    if list(names) == ["arr_0", "arr_1"]:  # an unnamed pair
        return {"arr_0": ("x", NO_SPLIT), "arr_1": ("y", NO_SPLIT)}
    return {name: _parse(name) for name in names}


def _parse(name: str) -> tuple[str, str]:
    """The name's stem and its split."""
    letters = re.sub("[^a-z0-9]", "", name.lower())
    word = _SPLIT.search(letters)
    return (letters.replace(word[0], "", 1), str(word.lastgroup)) if word else (letters, NO_SPLIT)
