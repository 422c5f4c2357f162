"""From a name on the command line to an attack."""

from rejectbench.attacks.art_adapter import create_art_attack
from rejectbench.attacks.base import ATTACKS, Attack, parse_settings, with_settings
from rejectbench.attacks.foolbox_adapter import create_foolbox_attack

_LIBRARIES = {"foolbox": create_foolbox_attack, "art": create_art_attack}


def find_attacks(text: str, norm: str) -> dict[str, Attack]:
    """The attacks that `NAME`, `GLOB`, `foolbox:NAME` or `art:NAME` stands for, each with optional `:key=value,...`."""
    name, _, rest = text.partition(":")
    if name in _LIBRARIES:
        their_name, _, settings = rest.partition(":")
        return {text: _LIBRARIES[name](their_name, parse_settings(settings), norm)}
    if rest:
        return {text: with_settings(ATTACKS[name], parse_settings(rest))}
    return {match: ATTACKS[match] for match in ATTACKS.matching(name)}
