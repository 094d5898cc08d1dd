"""Decides what runs where. It touches nothing."""

from gpumatrix.plan.options import Options
from gpumatrix.plan.placement import Plan, describe, place, plan_session
from gpumatrix.plan.work import build_axes, build_commands, build_key, gpus_needed, prepare_steps

__all__ = [
    "Options",
    "Plan",
    "build_axes",
    "build_commands",
    "build_key",
    "describe",
    "gpus_needed",
    "place",
    "plan_session",
    "prepare_steps",
]
