"""Splits the unit off a mathematical answer, and tells whether two units agree. No unit is converted."""

import re

# Each unit's symbol, and then its other spellings. A plural `s` is removed before the lookup.
_SPELLINGS = """
    mm millimeter millimetre | cm centimeter centimetre | dm decimeter | m meter metre | km kilometer kilometre
    in inch inches | ft foot feet | yd yard | mi mile | acre | ha hectare | unit
    mg milligram | g gram gm | kg kilogram | lb pound | oz ounce | ton tonne
    mL ml milliliter millilitre | L l liter litre | gal gallon | qt quart | cup
    ms millisecond | s sec second | min minute | h hr hour | day | week | month | yr year | am | pm
    deg degree | rad radian | C celsius | F fahrenheit | K kelvin | dollar usd | cent | euro eur
    N newton | J joule | W watt | V volt | A amp ampere | ohm | Hz hertz | Pa pascal | mol mole
    kJ kilojoule | kW kilowatt | kN | kPa | kHz | MHz | eV | cal calorie | kcal
"""
_SYMBOLS = {word: names.split()[0] for names in re.split(r"[|\n]", _SPELLINGS) for word in names.split()}
_COMPOUNDS = {"mph": "mi/h", "kph": "km/h", "kmph": "km/h", "a.m.": "am", "p.m.": "pm", "^\\circ": " deg "}
_POWERS = {"square": "2", "sq": "2", "squared": "2", "cubic": "3", "cu": "3", "cubed": "3"}
_FUNCTIONS = {"sin", "cos", "tan", "cot", "csc", "log", "exp", "sqrt", "mod", "and", "infinity", "percent"}

_SPACE = r"(?:\s|~|\\[,;: ])"
_EXPONENT = r"(?:\^(?:\d|\{-?\d\}))"
_TEXT = r"\\(?:text(?:rm|normal|bf|it)?|mathrm|mbox)\s*\{(?:[^{}\d]|\^\d|\^\{-?\d\})*\}"
_UNIT_PART = rf"(?:\^\\circ|{_TEXT}{_EXPONENT}?|(?<!\\)[A-Za-z]++\.?{_EXPONENT}?)"
# What follows a value to the end of an item of a list. Whether bare letters are a unit is decided afterwards.
_TRAILING = re.compile(
    rf"(?:(?<=[\d}})])|(?<=\\pi\b)){_SPACE}*+(?P<unit>{_UNIT_PART}(?:(?:{_SPACE}|/|\\cdot\b)*+{_UNIT_PART}){{0,7}})"
    r"(?=\s*(?:[,;)\]]|\Z))"
)
_BASE = re.compile(r"(?<=\d)_\{?(\d+)\}?")
_DEGREE_SIGN = re.compile(r"\^\s*\{\s*\\circ\s*\}|\^\s+\\circ|\u00b0|\\degree\b")
_CURRENCIES = {"\\$": "dollar", "\N{EURO SIGN}": "euro", "\N{POUND SIGN}": "pound"}


def symbol_of(word: str) -> str | None:
    """Returns the symbol of a known unit of measure."""
    if len(word) == 1:
        return _SYMBOLS.get(word)
    singular = word.lower().removesuffix("s")
    return _SYMBOLS.get(word) or _SYMBOLS.get(word.lower()) or (_SYMBOLS.get(singular) if len(singular) > 1 else None)


def is_unit_word(word: str) -> bool:
    """Returns whether a word of prose names a unit of measure, or is part of such a name."""
    return word in _COMPOUNDS or word in _POWERS or all(symbol_of(part) for part in word.split("/"))


def split_units(answer: str) -> tuple[str, set[str]]:
    """Returns an answer in LaTeX without its units, and those units as words, such as `cm^2` or `apple`."""
    units = {f"base{base}" for base in _BASE.findall(answer)}
    for sign, name in _CURRENCIES.items():
        if sign in answer:
            units.add(name)
            answer = answer.replace(sign, "")

    def remove(match: re.Match[str]) -> str:
        if not _is_unit(match):
            return match[0]
        units.update(_unit_words(match["unit"]))
        return ""

    return _TRAILING.sub(remove, _DEGREE_SIGN.sub(r"^\\circ", answer)), units


def units_agree(first: set[str], second: set[str]) -> bool:
    """A unit on one side only agrees. Units of measure must be the same, and other words must overlap."""
    if not first or not second:
        return True
    measures = [{word for word in words if _is_measure(word)} for words in (first, second)]
    if any(measures):
        return measures[0] == measures[1]
    return bool(first & second)


def _is_measure(word: str) -> bool:
    name = word.partition("^")[0]
    return name in _SYMBOLS or name.startswith("base") or (len(name) <= 4 and not name.islower())


def _is_unit(match: re.Match[str]) -> bool:
    """Tells a unit from the variables of `2ab` or `3t`, and from words that change the value."""
    unit = match["unit"]
    words = re.findall(r"(?<![\\A-Za-z])[A-Za-z]+", unit)
    if _FUNCTIONS.intersection(words) or {"not", "or"}.intersection(words) or words in (["i"], ["e"]):
        return False
    if unit.startswith(("\\", "^")):
        return True
    word = words[0]
    is_spaced = match.start("unit") > match.start()
    if len(word) == 1:
        follows_plain_number = re.search(r"(?:^|[,=])\s*-?[\d.]+\Z", match.string[: match.start()])
        return bool(is_spaced and follows_plain_number and all(symbol_of(each) for each in words))
    return is_unit_word(word) or unit in _COMPOUNDS or (is_spaced and len(word) > 3)


def _unit_words(unit: str) -> list[str]:
    """Spells a unit in one way: `square metres per second` and `m^2 s^{-1}` both give `m^2` and `s^-1`."""
    for compound, parts in _COMPOUNDS.items():
        unit = unit.replace(compound, parts)
    factors: list[tuple[str, int]] = []
    power = 1
    sign = 1
    for token in re.findall(r"(?<![\\A-Za-z])[^\W\d]+|-?\d|/", unit):
        if token in ("/", "per"):
            sign = -1
        elif token in ("squared", "cubed") or token[-1].isdigit():
            if factors:
                factors[-1] = (factors[-1][0], sign * int(_POWERS.get(token, token)))
        elif token in _POWERS:
            power = int(_POWERS[token])
        else:
            factors.append((symbol_of(token) or token.removesuffix("s"), sign * power))
            power = 1
    return [name if exponent == 1 else f"{name}^{exponent}" for name, exponent in factors]
