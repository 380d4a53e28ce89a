"""Made-up words, names and addresses. As in real text, a few are common and most are rare."""

import random
from functools import cache

_STARTS = "b c d f g h j k l m n p r s t v w z br ch cl cr dr fl fr gr pl pr sh sk sl sp st th tr".split()  # noqa: SIM905
_VOWELS = "a a a e e e e i i i o o o u u y ai au ea ee ie oo ou".split()  # noqa: SIM905
_ENDS = ["", "", "", "", "", "", "ck", "d", "l", "ll", "m", "n", "nd", "ng", "r", "rt", "s", "st", "t"]
_ACCENTS = str.maketrans("aeou", "áéöü")


@cache
def _words(size, most_syllables):
    pick, words = random.Random(size), {}
    while len(words) < size:
        syllables = range(pick.randint(1, most_syllables))
        words["".join(pick.choice(_STARTS) + pick.choice(_VOWELS) for _ in syllables) + pick.choice(_ENDS)] = None
    return list(words)


@cache
def _names(size):
    return [(word.translate(_ACCENTS) if n % 25 == 24 else word).title() for n, word in enumerate(_words(size, 3))]


class Writer(random.Random):
    def below(self, limit):
        return int(self.random() * limit)

    def one_of(self, words):
        """By Zipf's law, with a flat head: the commonest has about 1% of the draws."""
        return words[int(10 * (len(words) / 10) ** self.random()) - 10]

    def words(self, least, most):
        return " ".join([self.one_of(_words(50_000, 2)) for _ in range(least + self.below(most - least + 1))])

    def name(self):
        return f"{self.one_of(_names(5000))} {self.one_of(_names(60_000))}"

    def email(self, name):
        return f"{name.lower().replace(' ', '.')}{self.below(100)}@{self.one_of(_words(2000, 2))}.example"

    def reference(self):
        return f"{self.getrandbits(64):016x}"

    def address(self):
        return {
            "street": f"{1 + self.below(200)} {self.one_of(_names(20_000))} {self.choice(('Road', 'Street', 'Lane'))}",
            "city": self.one_of(_names(3000)),
            "postcode": f"{self.below(100_000):05}",
            "country": self.choice(("GB", "DE", "FR", "ES", "NL", "US")),
        }
