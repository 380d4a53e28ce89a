"""The order in which tiers pass jobs on."""

from afterwork.config.sections import Route
from afterwork.config.settings import TierSettings


def routes(tiers: dict[str, TierSettings]) -> dict[str, Route]:
    """The tiers that pass jobs on, each before its target, so that one pass can carry a job all the way."""

    def steps_left(tier: TierSettings) -> int:
        return 1 + steps_left(tiers[tier.route.target]) if tier.route.target else 0

    moving = [tier for tier in tiers.values() if tier.route.target and tier.route.move_after is not None]
    return {tier.name: tier.route for tier in sorted(moving, key=steps_left, reverse=True)}
