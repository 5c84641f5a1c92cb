"""A kernel language: sequential array programs in, scheduled kernels out."""

from tkdsl.errors import *  # noqa: F403
