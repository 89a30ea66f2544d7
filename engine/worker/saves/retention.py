"""Which autosaves stay: the last two, and a few older ones that have what the newest has lost."""

from __future__ import annotations

from typing import NamedTuple

KEPT = 2
# Losing a smaller share of a save's arrays is tidying up.
NOTABLE_LOSS = 0.1
# Of the times that the hosts went on without their variables.
MOST_BREAKS = 3
LEFT_OUT = "is left out"


class Autosave(NamedTuple):
    name: str
    flaws: set[str]
    # The bytes of each variable's arrays.
    sizes: dict[str, int]
    # When the hosts went on without it, if they did.
    spared_at: str | None = None

    def faults(self) -> set[str]:
        """A variable that a loop has donated is left out of every save of that loop."""
        return {flaw for flaw in self.flaws if not flaw.endswith(LEFT_OUT)}

    def lost_in(self, newer: Autosave) -> dict[str, int]:
        """Its variables with arrays that `newer` lacks, unless that is little."""
        lost = {name: size for name, size in self.sizes.items() if name not in newer.sizes}
        return lost if sum(lost.values()) > NOTABLE_LOSS * sum(self.sizes.values()) else {}


def _before_flaws(newest: Autosave, older: list[Autosave]) -> list[Autosave]:
    """The last before the latest flaw, the one with the fewest, and the last sound one: NaNs can change their name."""
    found, remaining = [], set(newest.flaws)
    for save in older:
        if remaining - save.flaws:
            found.append(save)
            remaining &= save.flaws
    sound = [save for save in older if newest.faults() and not save.faults()]
    return [*found[:1], *found[-1:], *sound[:1]]


def _before_losses(newest: Autosave, older: list[Autosave]) -> list[Autosave]:
    """The last with variables that are gone, as after an exception in a function, and the one with the most."""
    found = [save for save in older if save.lost_in(newest)]
    return [found[0], max(found, key=lambda save: sum(save.lost_in(newest).values()))] if found else []


def to_keep(saves: list[Autosave]) -> set[str]:
    """`saves` has the oldest first."""
    newest, *older = saves[::-1]
    breaks = sorted({save.spared_at for save in saves if save.spared_at})[-MOST_BREAKS:]
    spared = [save for save in saves if save.spared_at in breaks]
    return {
        save.name for save in [*saves[-KEPT:], *spared, *_before_flaws(newest, older), *_before_losses(newest, older)]
    }


def better(saves: list[Autosave]) -> tuple[list[str], Autosave] | None:
    """What is wrong with the newest, and an older save with which it is not."""
    newest, *older = saves[::-1]
    for save in sorted(older, key=lambda save: bool(save.faults())):
        if new := sorted(newest.faults() - save.flaws):
            return new, save
    for save in older:
        if (lost := save.lost_in(newest)) and sum(newest.sizes.values()) < sum(save.sizes.values()):
            return [f"`{max(lost, key=lost.__getitem__)}` is gone"], save
    return None
