"""Builds the native engine. Where that fails, the package installs with the portable one."""

import os
from glob import glob

from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(
            "canonrep.codec._native",
            sources=["canonrep/codec/native/module.cpp"],
            depends=sorted(glob("canonrep/codec/native/*.h")),
            language="c++",
            extra_compile_args=[
                "-std=c++17",
                "-O3",
                "-g0",
                "-fno-exceptions",
                "-fno-rtti",
                "-fno-strict-aliasing",
                "-fvisibility=hidden",
            ],
            optional=os.environ.get("CANONREP_ENGINE") != "native",
        )
    ]
)
