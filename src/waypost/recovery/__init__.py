"""Carrying on after a failure: the recovery context, the local tier, and the supervisor of `waypost run`."""

from waypost.recovery.context import RecoveryContext, context

__all__ = ["RecoveryContext", "context"]
