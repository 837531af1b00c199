"""Drafts by copying what followed the longest earlier occurrence of a sequence's ending.

Tokens are spelled as the characters of a string, whose searches are quick enough to need no index.
"""

from array import array
from bisect import bisect_right

from tsrun.speculation.rates import HitRates

END = chr(0x10FFFF)  # of a remembered reply
LENGTHS = (1, 2, 3, 4, 6, 10, 20)  # a match's kind is the last of these that its length reaches
PRIOR = (0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.95)
NEARBY = 24  # tokens after a copied passage in which an edited copy of it is likely to resume


def spell(tokens: list[int]) -> str:
    return array("I", tokens).tobytes().decode("utf-32-le", "surrogatepass")


def _kind(length: int) -> int:
    return bisect_right(LENGTHS, length) - 1


class Cursor:
    """One sequence's best match: its last `length` tokens also stand just before `place`."""

    def __init__(self, earlier: str, tokens: list[int], rates: HitRates) -> None:
        self._text, self._known, self._rates = earlier + spell(tokens), len(tokens), HitRates(rates)
        self._left = 0  # where the last long match broke off
        self._place, self._length = self._search(self._text)

    def _search(self, text: str) -> tuple[int, int]:
        """The longest match, and of those the latest. Each search goes on from the last: one pass in all."""
        place, length, stop = 0, 0, len(text) - 1
        while length < LENGTHS[-1] and (found := text.rfind(text[-length - 1 :], 0, stop)) >= 0:
            length += 1
            place = stop = found + length
        if length and self._left:
            nearby = text.find(text[-length:], max(self._left - length, 0), min(self._left + NEARBY, len(text) - 1))
            place = place if nearby < 0 else nearby + length
        return place, length

    def follow(self, tokens: list[int]) -> None:
        """Reads the tokens that are new. Every guess is scored, whether or not a step verified it."""
        fresh, self._known = spell(tokens[self._known :]), len(tokens)
        if len(fresh) > LENGTHS[-1]:
            self._text += fresh
            self._place, self._length = self._search(self._text)
            return
        for token in fresh:
            hit = self._length > 0 and self._text[self._place] == token
            if self._length:
                self._rates.observe(_kind(self._length), hit)
            self._text += token
            if hit:
                self._place, self._length = self._place + 1, self._length + 1
            else:
                self._left = self._place if self._length >= LENGTHS[3] else self._left
                self._place, self._length = self._search(self._text)

    def draft(self, forced: list[int], most: int, least_chance: float) -> tuple[list[int], list[float]]:
        """`forced` and what may follow it, with the chance for each token that it and all before it are right."""
        text, place, length = self._text, self._place, self._length
        if forced:
            place, length = self._search(text := text + spell(forced))
        tokens, chances, chance = forced[:most], [1.0] * min(len(forced), most), 1.0
        for token in (text[place : place + most] * most)[: most - len(tokens)] if length else "":  # it may be a loop
            chance *= self._rates[_kind(length)]
            if token == END or chance < least_chance:
                break
            tokens.append(ord(token))
            chances.append(chance)
            length += 1
        return tokens, chances
