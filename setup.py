"""Lists the packages; everything else is in setup.cfg.

`lowering/` and `backends/` install inside `tkdsl`. Their links there may be missing (in an sdist, or on Windows),
so they are searched for under their own names.
"""

from setuptools import find_packages, setup

MOVED = ("lowering", "backends")
own = find_packages(include=["tkdsl", "tkdsl.*"], exclude=[f"tkdsl.{name}*" for name in MOVED])
moved = find_packages(include=[f"{name}*" for name in MOVED])

setup(
    packages=own + [f"tkdsl.{package}" for package in moved],
    package_dir={"tkdsl": "tkdsl"} | {f"tkdsl.{name}": name for name in MOVED},
)
