"""Observe, plan, apply: the one loop behind both the operator and local mode."""

from layerline.control.desired_state import Decision, Goal, Health, Member, Notice, Ports, Rebalancing, Report
from layerline.control.loop import ControlLoop

__all__ = ["ControlLoop", "Decision", "Goal", "Health", "Member", "Notice", "Ports", "Rebalancing", "Report"]
